import { choices } from "./api.js";
import { describe, steering } from "./dials.js";
import { byId, element, reporting, shade } from "./dom.js";

// The unsteered side has a conversation of its own, or it would imitate the steered replies.
let histories = { steered: [], plain: [] };
let writing = null;

async function answer(replies, title, messages, steer, seed) {
  const text = element("p");
  const thought = element("p", { className: "thought" });
  replies.append(element("article", { className: steer.length ? "reply steered" : "reply" }, element("h3", {}, title), text));
  const log = byId("log");
  const probe = byId("probe").value;
  const body = { messages, steer, seed, temperature: 0.3, watch: probe ? [probe] : [] };
  const paint = ({ text, scores }) => shade(element("span", { title: `${probe} ${scores[probe].toFixed(2)}` }, text), scores[probe] / 2);
  try {
    for await (const choice of choices(body, writing.signal)) {
      const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 120;
      if (choice.delta.reasoning_content) {
        text.before(thought);
        thought.append(choice.delta.reasoning_content);
      }
      text.append(...(choice.watch?.map(paint) ?? [choice.delta.content]));
      if (follows) log.scrollTop = log.scrollHeight;
    }
  } catch (fault) {
    if (fault.name !== "AbortError") throw fault;
  }
  return [...messages, { role: "assistant", content: text.textContent }];
}

function setWriting(controller) {
  writing = controller;
  byId("send").hidden = byId("clear").disabled = Boolean(writing);
  byId("stop").hidden = !writing;
  byId("log").ariaBusy = String(Boolean(writing));
  byId("message").focus();
}

async function send() {
  const content = byId("message").value.trim();
  if (writing || !content) return;
  const replies = element("div", { className: "replies" });
  const turn = element("div", { className: "turn" }, element("p", { className: "question" }, content), replies);
  byId("welcome").hidden = true;
  byId("log").append(turn);
  byId("message").value = "";
  turn.scrollIntoView();
  const steer = steering();
  const seed = Math.floor(Math.random() * 2 ** 31);
  const ask = (title, history, rules) => answer(replies, title, [...history, { role: "user", content }], rules, seed);
  setWriting(new AbortController());
  try {
    const [steered, plain] = await Promise.all([
      ask(describe(steer) || "unsteered", histories.steered, steer),
      steer.length && byId("compare").checked ? ask("unsteered", histories.plain, []) : null,
    ]);
    histories = { steered, plain: plain ?? [...histories.plain, ...steered.slice(-2)] };
  } catch (fault) {
    writing.abort();
    turn.remove();
    byId("message").value ||= content;
    throw fault;
  } finally {
    setWriting(null);
  }
}

export function startChat() {
  byId("composer").onsubmit = reporting(send);
  byId("stop").onclick = () => writing?.abort();
  byId("message").onkeydown = (event) => {
    if (event.key === "Escape") writing?.abort();
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) reporting(send)(event);
  };
  byId("clear").onclick = () => {
    histories = { steered: [], plain: [] };
    byId("log").replaceChildren(Object.assign(byId("welcome"), { hidden: false }));
  };
}
