// Shows a chat's turns. What their buttons do comes in `actions`.
import { isUnsteered } from "./conversation.js";
import { describe } from "./dials.js";
import { button, byId, copyButton, element, reporting, shade } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const views = new WeakMap(); // of turns and replies, so that what is shown already stays as it is
const log = byId("log");
const welcome = byId("welcome");

// Keeps the end in view, unless the user has scrolled away from it.
function following(change) {
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 120;
  change();
  if (follows) log.scrollTop = log.scrollHeight;
}

// Moving an element that is in place already would take the focus from it.
function setChildren(parent, wanted) {
  for (const child of [...parent.children]) if (!wanted.includes(child)) child.remove();
  wanted.forEach((child, n) => parent.children[n] === child || parent.insertBefore(child, parent.children[n] ?? null));
}

function legend(probe) {
  const swatch = (value, text) => shade(element("span", {}, text), value);
  return element("p", { className: "legend quiet" }, `${probe}: `, swatch(-1, "absent"), swatch(0, "unclear"), swatch(1, "present"));
}

function replyView(reply) {
  const thought = element("p");
  const fold = element("details", { className: "thought" }, element("summary", {}, "Reasoning"), thought);
  const [title, text, mark] = [element("h3"), element("div", { className: "text" }), element("span", { className: "mark" })];
  const more = button("Continue", () => {});
  const footer = element("footer", {}, mark, more, copyButton("Copy the reply", () => reply.content));
  const root = element("article", { className: "reply" }, title, fold, text, reply.probe && legend(reply.probe), footer);
  let shownText = "";
  const paint = ([piece, score]) => shade(element("span", { title: `${reply.probe} ${score.toFixed(2)}` }, piece), score / 2);
  function update(isWriting) {
    following(() => {
      fold.hidden = !reply.reasoning;
      fold.firstChild.textContent = isWriting && !reply.content ? "Reasoning…" : "Reasoning";
      if (thought.textContent !== reply.reasoning) thought.textContent = reply.reasoning;
      if (reply.probe) text.append(...reply.scores.slice(text.children.length).map(paint));
      const isCut = !isWriting && reply.finish !== "stop";
      mark.textContent = !isCut ? "" : reply.finish === "length" ? "Cut off at the token limit." : "Stopped before the end.";
      more.hidden = !isCut;
    });
    const isStale = shownText !== reply.content || (!isWriting && reply.content && (text.ariaBusy === "true" || !text.matches(".rendered")));
    if (!reply.probe && isStale) showMarkdown(text, (shownText = reply.content), isWriting, following);
  }
  return { root, title, more, update };
}

function turnView(turn, actions) {
  const question = element("p", { className: "question" }, turn.question);
  const edit = button("Edit", () => {
    const field = element("textarea", { value: turn.question, rows: 3, required: true, ariaLabel: "Your message, edited" });
    const leave = () => (form.replaceWith(question), edit.focus());
    const buttons = element("div", { className: "row" }, button("Cancel", leave), element("button", { className: "primary" }, "Send edit"));
    const form = element("form", { className: "editing" }, field, buttons);
    form.onsubmit = reporting(() => (leave(), actions.redo(turn, field.value)));
    actions.sendsOnEnter(field);
    field.addEventListener("keydown", (event) => event.key === "Escape" && leave());
    question.replaceWith(form);
    field.focus();
  });
  const retry = button("Retry", () => actions.redo(turn, turn.question), { title: "Write it again, under the dials as they are now" });
  const replies = element("div", { className: "replies" });
  return { replies, root: element("div", { className: "turn" }, question, replies, element("footer", {}, edit, retry)) };
}

export function showTurns({ turns, compare }, writing, actions) {
  const roots = turns.map((turn, index) => {
    const view = viewOf(turn, () => turnView(turn, actions));
    const isPlain = isUnsteered(turns, index);
    const sides = compare && turn.plain && !isPlain ? ["steered", "plain"] : ["steered"];
    setChildren(view.replies, sides.map((side) => {
      const reply = turn[side];
      const { root, title, more, update } = viewOf(reply, replyView);
      title.textContent = describe(reply.steer) || (isPlain || side === "plain" ? "unsteered" : "no dial, after steered replies");
      root.classList.toggle("steered", reply.steer.length > 0);
      more.onclick = reporting(() => actions.goOn(index, side));
      update(writing.has(reply));
      return root;
    }));
    return view.root;
  });
  following(() => setChildren(log, roots.length ? roots : [welcome]));
}

function viewOf(subject, make) {
  if (!views.has(subject)) views.set(subject, make(subject));
  return views.get(subject);
}

export const showGrown = (reply) => views.get(reply)?.update(true);
