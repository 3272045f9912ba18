// Shows the server's overview. A client's text is only ever set as an element's text.

import { drawChart, find, setText, showList } from "./dom.js";
import { cores, count, duration, size } from "./format.js";

const KINDS = { e2b: "E2B", mcp: "MCP" };
const LEAST_MEMORY_TOP = 64 << 20;
const NEARLY_FULL = 0.9;

export function showOverview(overview, search) {
  setText(find("#server"), `${location.host} · version ${overview.version}`);
  showTotals(overview);
  showSandboxes(overview.sandboxes, search);
  showKeys(overview);
  showEvents(overview.events);
  find("main").hidden = false;
}

function showTotals({ totals, totals_seconds, quotas, keys }) {
  const paused = keys.reduce((sum, key) => sum + key.paused, 0);
  const cards = [
    [count, 4, `of ${count(quotas.max_sandboxes)}${paused ? `, and ${count(paused)} paused` : ""}`],
    [cores, 1, "cores"],
    [size, LEAST_MEMORY_TOP, ""],
  ];
  cards.forEach(([format, leastTop, note], index) => {
    const card = find("#totals").children[index];
    const points = totals.map(([age, ...values]) => [age, values[index]]);
    setText(find("b", card), format(points.at(-1)[1]));
    setText(find("span", card), note);
    setText(find("footer", card), drawChart(find("svg", card), points, totals_seconds, leastTop, format));
  });
}

function showSandboxes({ rows, matching, page, page_size, history_seconds }, search) {
  showList(find("#sandboxes tbody"), find("#sandbox-row"), rows, (row) => row.id, (element, row) => {
    element.dataset.state = row.state;
    const texts = {
      id: row.id,
      state: row.state === "running" ? "" : row.state,
      labels: row.labels.join(" · "),
      key: row.key,
      kind: KINDS[row.kind] ?? row.kind,
      template: row.template,
      age: duration(row.age),
    };
    for (const [name, text] of Object.entries(texts)) setText(find(`.${name}`, element), text);
    find(".labels", element).title = row.labels.join("\n");
    find("button", element).setAttribute("aria-label", `End ${row.id}`);
    [["cpus", cores, 1], ["memory", size, LEAST_MEMORY_TOP]].forEach(([name, format, leastTop], index) => {
      const cell = find(`.${name}`, element);
      const points = row.history.map(([age, ...values]) => [age, values[index]]);
      cell.title = drawChart(find("svg", cell), points, history_seconds, leastTop, format);
      setText(find("span", cell), row[name] === null ? "–" : format(row[name]));
    });
  });

  const [first, last] = [page * page_size + 1, page * page_size + rows.length];
  const hasPages = matching > page_size;
  const range = hasPages ? `${count(first)} to ${count(last)} of ${count(matching)}. ` : "";
  setText(find("#range"), `${range}Charts show the last ${history_seconds / 60} minutes.`);
  const nothing = search.trim() ? "No sandbox matches the search." : "No sandbox is running.";
  setText(find("#no-sandboxes"), matching ? "" : nothing);
  find("#sandboxes").hidden = find("#below-sandboxes").hidden = !matching;
  find("#pages").hidden = !hasPages;
  find("#previous").setAttribute("aria-disabled", page === 0); // A button with `disabled` would lose the focus.
  find("#next").setAttribute("aria-disabled", last === matching);
}

function showKeys({ keys, quotas }) {
  showList(find("#keys tbody"), find("#key-row"), keys, (key) => key.name, (element, key) => {
    setText(find(".name", element), key.name);
    setText(find("small", element), key.is_removed ? "removed" : key.is_admin ? "admin" : "");
    showQuota(element.cells[1], key.running, quotas.sandboxes_per_key);
    showQuota(element.cells[2], key.stored, quotas.snapshots_per_key);
    showQuota(element.cells[3], key.requests_in_progress, quotas.requests_per_key);
    setText(find(".starts", element), count(key.starts));
    setText(find(".cpu-time", element), duration(key.cpu_time));
    setText(find(".refusals", element), count(key.refusals));
  });
}

function showQuota(cell, used, quota) {
  setText(find("span", cell), count(used));
  setText(find("small", cell), `/ ${count(quota)}`);
  find(".meter div", cell).style.width = `${Math.min(100, (100 * used) / quota)}%`;
  cell.classList.toggle("nearly-full", used >= NEARLY_FULL * quota);
}

function showEvents(events) {
  showList(find("#events"), find("#event-row"), events, (_, index) => index, (element, event) => {
    setText(find(".age", element), `${duration(event.age)} ago`);
    setText(find("b", element), event.key);
    setText(find("code", element), event.sandbox);
    setText(find(".text", element), event.text);
  });
  find("#no-events").hidden = events.length > 0;
}
