// A remote worker with no dependencies, for Node.js 26:
//   node remote_worker.mjs http://127.0.0.1:8000/flowq WORKER_KEY
import { setTimeout as sleep } from "node:timers/promises";

const [baseUrl, workerKey] = process.argv.slice(2);
const LEASE_SECONDS = 30;
const WAIT_SECONDS = 20;

// Each takes the payload, and an AbortSignal for when the job is cancelled or its lease is lost.
const handlers = {
  shout: ({ text }) => ({ text: text.toUpperCase() }),
};

async function postJson(path, body) {
  const response = await fetch(`${baseUrl}/api/v1/${path}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${workerKey}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout((WAIT_SECONDS + 10) * 1000),
  });
  if (!response.ok) throw new Error(`${path}: ${response.status} ${await response.text()}`, { cause: response.status });
  return response.status === 204 ? null : response.json();
}

async function sendHeartbeat({ job, lease_token }, controller) {
  try {
    const { status } = await postJson(`jobs/${job.id}/heartbeat`, { lease_token, extend_secs: LEASE_SECONDS });
    if (status !== "running") controller.abort();
  } catch (error) {
    console.error(error.message);
    if (error.cause === 409) controller.abort();
  }
}

async function runJob(lease) {
  const { job, lease_token } = lease;
  const controller = new AbortController();
  using heartbeatTimer = setInterval(sendHeartbeat, (LEASE_SECONDS * 1000) / 3, lease, controller);
  const [route, outcome] = await Promise.try(handlers[job.task_name], job.payload, controller.signal).then(
    (result) => ["complete", { result }],
    (error) => ["fail", { error: String(error), traceback: Error.isError(error) ? error.stack : null }],
  );
  if (controller.signal.aborted) return;
  await postJson(`jobs/${job.id}/${route}`, { lease_token, ...outcome });
  console.log(job.id, route);
}

while (true) {
  try {
    const { jobs } = await postJson("queues/node/lease", { max_jobs: 10, lease_secs: LEASE_SECONDS, wait_secs: WAIT_SECONDS });
    // A job whose outcome is not delivered is leased again when its lease expires.
    await Promise.all(jobs.map((lease) => runJob(lease).catch(console.error)));
  } catch (error) {
    console.error(error.message);
    await sleep(1000);
  }
}
