const bar = document.getElementById("bar");

// `url` redirects to the job's stream with a new token, so opening it again also replaces an expired token.
function followJob(url, retryDelayMs = 1000) {
  const events = new EventSource(url);
  events.addEventListener("status", ({ data }) => {
    const job = JSON.parse(data);
    retryDelayMs = 1000;
    if (job.progress) bar.value = job.progress.done / job.progress.total;
    document.getElementById("status").value = [job.status, job.progress?.message].filter(Boolean).join(": ");
    if (["completed", "failed", "cancelled"].includes(job.status)) events.close();
  });
  // EventSource does not reconnect after an HTTP error, such as 401 or 503.
  events.addEventListener("error", () => {
    events.close();
    setTimeout(followJob, retryDelayMs, url, Math.min(2 * retryDelayMs, 30_000));
  });
}

followJob(bar.dataset.events);
