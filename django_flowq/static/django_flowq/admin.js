"use strict";

// Live refresh: polls the page and replaces each [data-live] region that has changed.
{
  const page = document.querySelector("[data-refresh]");
  const staleNotice = document.getElementById("flowq-stale");
  const htmlByRegionId = new Map();
  const FETCH_TIMEOUT_MS = 15000;
  let isPointerDown = false;

  function isInUse(region) {
    const selection = getSelection();
    return isPointerDown || (!selection.isCollapsed && selection.containsNode(region, true));
  }

  function getFocusableElements(region) {
    return [...region.querySelectorAll("a[href], button, summary, [tabindex]")];
  }

  // Identifies a control by its target, so that focus is never restored to a different action.
  function getControlKey(control) {
    return ["href", "formaction", "value"].map((name) => control.getAttribute(name)).join() + control.tagName;
  }

  function replaceRegion(region, replacement) {
    const focusedKey = region.contains(document.activeElement) && getControlKey(document.activeElement);
    const scrollPositions = [...region.querySelectorAll("[tabindex]")].map((element) => [element.scrollLeft, element.scrollTop]);
    const wasOpen = new Map([...region.querySelectorAll("details[id]")].map((item) => [item.id, item.open]));
    region.replaceChildren(...replacement.childNodes);
    for (const details of region.querySelectorAll("details[id]")) {
      details.open = wasOpen.get(details.id) ?? details.open;
    }
    region.querySelectorAll("[tabindex]").forEach((element, index) => element.scrollTo(...(scrollPositions[index] ?? [0, 0])));
    getFocusableElements(region)
      .find((control) => getControlKey(control) === focusedKey)
      ?.focus({ preventScroll: true });
  }

  // Resolves to whether polling should continue.
  async function refreshPage() {
    // A redirect means that the session expired or the row was deleted.
    const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
    if (!response.ok) throw new Error(`The server answered ${response.status}.`);
    const latest = new DOMParser().parseFromString(await response.text(), "text/html");
    let hasDeferredUpdate = false;
    for (const region of document.querySelectorAll("[data-live]")) {
      const replacement = latest.getElementById(region.id);
      if (!replacement || replacement.innerHTML === htmlByRegionId.get(region.id)) continue;
      if (isInUse(region)) {
        hasDeferredUpdate = true;
      } else {
        htmlByRegionId.set(region.id, replacement.innerHTML);
        replaceRegion(region, replacement);
      }
    }
    return hasDeferredUpdate || latest.querySelector("[data-refresh]") !== null;
  }

  async function pollPage() {
    let shouldContinue = true;
    if (!document.hidden) {
      try {
        shouldContinue = await refreshPage();
        staleNotice.hidden = true;
      } catch {
        staleNotice.hidden = false;
      }
    }
    if (shouldContinue) setTimeout(pollPage, page.dataset.refresh * 1000);
  }

  if (page) {
    // A button that is replaced between pointerdown and pointerup receives no click event.
    addEventListener("pointerdown", (event) => (isPointerDown = event.button === 0));
    for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPointerDown = false));
    setTimeout(pollPage, page.dataset.refresh * 1000);
  }
}

// Schedule form: previews the recurrence while the user types.
{
  const preview = document.getElementById("flowq-preview");
  const names = ["cron", "every", "timezone"];
  let latestRequestId = 0;

  async function updatePreview(form, requestId) {
    const query = new URLSearchParams(names.map((name) => [name, form.elements[name].value]));
    const response = await fetch(`${preview.dataset.url}?${query}`, { redirect: "error" }).catch(() => null);
    const html = response?.ok ? await response.text() : "No preview: the server did not answer.";
    if (requestId === latestRequestId) {
      preview.replaceChildren(...new DOMParser().parseFromString(html, "text/html").body.childNodes);
    }
  }

  preview?.closest("form").addEventListener("input", ({ target }) => {
    if (!names.includes(target.name)) return;
    const requestId = ++latestRequestId;
    setTimeout(() => requestId === latestRequestId && updatePreview(target.form, requestId), 200);
  });
}
