// Changes the page in place, so that a refresh disturbs neither the focus nor a selection.

export const find = (selector, parent = document) => parent.querySelector(selector);

export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Give `parent` one child for each item, in order. An item keeps the child that it had before.
export function showList(parent, template, items, idOf, fill) {
  const old = new Map([...parent.children].map((child) => [child.dataset.id, child]));
  const children = items.map((item, index) => {
    const id = String(idOf(item, index));
    const child = old.get(id) ?? template.content.firstElementChild.cloneNode(true);
    old.delete(id);
    child.dataset.id = id;
    fill(child, item);
    return child;
  });
  const focused = document.activeElement;
  old.forEach((child) => child.remove());
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // Moving an element takes its focus.
}

// Draw [age in seconds, value] points, oldest first, with the present at the right and zero at the bottom.
// The top is the highest value or `leastTop`, so that an idle sandbox's noise does not fill the chart.
export function drawChart(svg, points, seconds, leastTop, format) {
  if (!svg.firstChild) {
    svg.setAttribute("viewBox", "0 0 100 100");
    svg.setAttribute("preserveAspectRatio", "none");
    svg.append(...["polygon", "polyline"].map((name) => document.createElementNS(svg.namespaceURI, name)));
  }
  const peak = Math.max(0, ...points.map(([, value]) => value));
  const x = (age) => Math.max(0, 100 - (100 * age) / seconds).toFixed(2);
  const y = (value) => (100 - (100 * value) / Math.max(peak, leastTop)).toFixed(1);
  const line = points.map(([age, value]) => `${x(age)},${y(value)}`).join(" ");
  svg.firstChild.setAttribute("points", line && `${x(points[0][0])},100 ${line} ${x(points.at(-1)[0])},100`);
  svg.lastChild.setAttribute("points", line);
  const summary = line ? `Last ${seconds / 60} minutes, peak ${format(peak)}` : "No samples";
  svg.setAttribute("aria-label", summary);
  return summary;
}
