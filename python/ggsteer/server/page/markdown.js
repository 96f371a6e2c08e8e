import { json } from "./api.js";
import { copyButton, element, pause } from "./dom.js";

const latest = new WeakMap();
let queue = Promise.resolve();
let restsUntil = 0;

// The server renders it, with HTML escaped and images turned off. Until then, and without the server, it is plain text.
// While a reply grows, rendering takes a tenth of the time at most, which leaves the rest to the model.
export function showMarkdown(target, text, isGrowing, changing) {
  if (!target.classList.contains("rendered")) changing(() => (target.textContent = text));
  const isQueued = latest.has(target);
  latest.set(target, { text, isGrowing });
  target.ariaBusy = "true";
  if (isQueued) return;
  queue = queue.then(async () => {
    while (latest.get(target).isGrowing && performance.now() < restsUntil) await pause(20);
    const [{ text }, start] = [latest.get(target), performance.now()];
    latest.delete(target);
    const html = await json("markdown", { texts: [text] }).then(({ html }) => html[0], () => null);
    changing(() => (html === null ? (target.textContent = text) : fill(target, html)));
    target.classList.toggle("rendered", html !== null);
    target.ariaBusy = String(latest.has(target));
    restsUntil = performance.now() + Math.min(Math.max(60, 9 * (performance.now() - start)), 1000);
  });
}

function fill(target, html) {
  target.innerHTML = html;
  for (const link of target.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.href });
  for (const code of target.querySelectorAll("pre")) {
    const frame = element("div", { className: "code" }, copyButton("Copy the code", () => code.textContent));
    code.replaceWith(frame);
    frame.append(code);
  }
}
