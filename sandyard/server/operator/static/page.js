// Keeps the page up to date, and handles searching, sorting, paging and ending a sandbox.

import { find, setText } from "./dom.js";
import { showOverview } from "./views.js";

const REFRESH_MS = 2000;
const OVERVIEW_TIMEOUT_MS = 15_000;
const END_TIMEOUT_MS = 120_000;

const view = { search: "", order: "age", descending: false, page: 0 };
const dialog = find("dialog");
const sortButtons = document.querySelectorAll("[data-order]");
let latestRefresh = 0;
let timer, shownAt;
let question; // what the dialog is asking about: a sandbox's `id`, and whether it `isEnding`

// Send a request and return the reply's JSON. An error has a message for the operator, and the reply's `status`.
async function ask(method, path, timeout) {
  let reply, body;
  try {
    // A relative URL would inherit the key of http://KEY@host/, and `fetch` refuses a URL with credentials.
    reply = await fetch(location.origin + path, { method, signal: AbortSignal.timeout(timeout) });
    body = reply.headers.get("content-type") === "application/json" && reply.status !== 204 && (await reply.json());
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? "No answer came in time." : "The server cannot be reached.");
  }
  if (reply.ok) return body;
  const message = `${body.message ?? `The server answered with status ${reply.status}`}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

async function refresh() {
  clearTimeout(timer);
  const number = ++latestRefresh;
  try {
    const overview = await ask("GET", `/operator/overview?${new URLSearchParams(view)}`, OVERVIEW_TIMEOUT_MS);
    if (number !== latestRefresh) return;
    view.page = overview.sandboxes.page;
    showOverview(overview, view.search);
    shownAt = new Date();
    showProblem("");
  } catch (error) {
    if (number !== latestRefresh) return;
    const age = shownAt ? ` The page was last updated at ${shownAt.toLocaleTimeString()}.` : "";
    // Each further request with a key that was removed would make the browser ask for another.
    const isKeyRefused = error.status === 401;
    showProblem(`${error.message}${age} ${isKeyRefused ? "Reload the page to give a key." : "Trying again…"}`);
    if (isKeyRefused) return;
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function showProblem(text) {
  setText(find("#problem"), text);
  setText(find("#connection"), text ? "Not connected" : "Live");
  document.body.dataset.connection = text ? "lost" : "live";
}

function changeView(changes) {
  Object.assign(view, { page: 0 }, changes);
  for (const button of sortButtons) {
    const direction = view.descending ? "descending" : "ascending";
    button.parentElement.setAttribute("aria-sort", button.dataset.order === view.order ? direction : "none");
  }
  refresh();
}

function askToEnd(row) {
  question = { id: row.dataset.id, isEnding: false };
  setText(find("#confirm-id"), question.id);
  setText(find("#confirm-key"), find(".key", row).textContent);
  showProgress("");
  dialog.showModal();
}

function showProgress(problem) {
  setText(find("#confirm-problem"), problem);
  setText(find("#confirm"), question.isEnding ? "Ending…" : "End sandbox");
  setText(find("#cancel"), question.isEnding ? "Close" : "Cancel");
  find("#confirm").setAttribute("aria-disabled", question.isEnding);
}

async function end() {
  const asked = question;
  asked.isEnding = true;
  showProgress("");
  let problem = "";
  try {
    await ask("DELETE", `/operator/sandboxes/${encodeURIComponent(asked.id)}`, END_TIMEOUT_MS);
  } catch (error) {
    if (error.status !== 404) problem = error.message;
  }
  asked.isEnding = false;
  setText(find("#notice"), problem ? `${asked.id} may still be running. ${problem}` : `${asked.id} has ended.`);
  if (dialog.open && question === asked) {
    showProgress(problem);
    if (!problem) {
      dialog.close();
      find("#sandboxes-title").focus({ preventScroll: true }); // The button that had the focus is about to go.
    }
  }
  refresh();
}

function onPress(button, action) {
  button.addEventListener("click", () => button.getAttribute("aria-disabled") === "true" || action());
}

for (const button of sortButtons) {
  const { order } = button.dataset;
  onPress(button, () =>
    changeView({ order, descending: order === view.order ? !view.descending : "descending" in button.dataset }),
  );
}
onPress(find("#previous"), () => changeView({ page: Math.max(view.page - 1, 0) }));
onPress(find("#next"), () => changeView({ page: view.page + 1 }));
onPress(find("#cancel"), () => dialog.close());
onPress(find("#confirm"), end);
find("#search").addEventListener("input", ({ target }) => changeView({ search: target.value }));
find("#sandboxes tbody").addEventListener("click", ({ target }) => {
  if (target.matches("button")) askToEnd(target.closest("tr"));
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
changeView({});
