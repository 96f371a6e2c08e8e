// The composer and the list of chats.
import { newReply, write, writePlain } from "./conversation.js";
import { loaded, showDials, showStrengths, steering } from "./dials.js";
import { byId, element, hasKeyboard, reporting } from "./dom.js";
import * as store from "./store.js";
import { showGrown, showTurns } from "./transcript.js";

const DOUBLE_CLICK = 500; // milliseconds
const { shown } = store;
const writing = new Set(); // replies
let work = null; // while there are any: { controller, began, done }
let frame = 0;

const actions = { redo, goOn, sendsOnEnter };
const refresh = () => showTurns(shown.chat, writing, actions);

// A fast model writes many tokens in one frame, and a layout for each would leave no time for clicks.
function showGrownInNextFrame() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => writing.forEach(showGrown));
}

function sendsOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

function showChats() {
  const title = ({ turns }) => turns[0]?.question.slice(0, 60) ?? "New chat";
  const chats = [shown.chat, ...store.all().filter((each) => each.id !== shown.chat.id && (each.turns.length || each.draft))];
  chats.sort((a, b) => b.changed - a.changed);
  byId("chats").replaceChildren(...chats.map((each) => element("option", { value: each.id }, title(each))));
  byId("chats").value = shown.chat.id;
}

function display(chat) {
  store.show(chat);
  byId("message").value = chat.draft;
  byId("compare").checked = chat.compare;
  byId("probe").value = chat.probe;
  showStrengths();
  showChats();
  refresh();
  byId("log").scrollTop = byId("log").scrollHeight;
}

async function stop() {
  work?.controller.abort();
  await work?.done;
}

async function open(chat) {
  await stop();
  store[shown.chat.turns.length || shown.chat.draft ? "save" : "remove"](shown.chat);
  store.save(chat);
  display(chat);
}

function setDraft(text) {
  byId("message").value = shown.chat.draft = text;
  store.save(shown.chat);
}

function setWork(newWork) {
  work = newWork;
  const hadFocus = ["send", "stop"].includes(document.activeElement.id) || document.activeElement.closest("footer");
  byId("send").hidden = Boolean(work);
  byId("stop").hidden = !work;
  byId("log").ariaBusy = String(Boolean(work));
  if (hasKeyboard && hadFocus) byId("message").focus();
}

// Each task writes replies. If one fails, all stop, and what they wrote stays.
async function run(...tasks) {
  const { chat } = shown;
  const [controller, done] = [new AbortController(), Promise.withResolvers()];
  const grown = (reply) => {
    if (reply.finish) writing.delete(reply);
    else if (writing.has(reply)) return showGrownInNextFrame();
    else writing.add(reply);
    refresh();
  };
  let failure = null;
  const fail = (fault) => ((failure ??= fault), controller.abort());
  chat.changed = Date.now();
  setWork({ controller, began: performance.now(), done: done.promise });
  store.save(chat);
  showChats();
  await Promise.all(tasks.map((task) => task(controller.signal, grown).catch(fail)));
  writing.clear();
  setWork(null);
  store.save(chat);
  refresh();
  done.resolve();
  if (!failure) return;
  if (failure.status === 400) await showDials().catch(() => {}); // one may have been renamed or deleted elsewhere
  throw failure;
}

const side = (turns, index, name) => (signal, grown) => (grown(turns[index][name]), write(turns, index, name, signal, grown));
const comparison = ({ compare, turns }) => (compare ? [(signal, grown) => writePlain(turns, signal, grown)] : []);

// If nothing at all is written, the chat is as it was before.
async function ask(question, replaced = []) {
  const { chat } = shown;
  const turn = { question, steered: newReply(steering(), byId("probe").value) };
  const index = chat.turns.push(turn) - 1;
  const running = run(side(chat.turns, index, "steered"), ...comparison(chat));
  byId("log").scrollTop = byId("log").scrollHeight;
  try {
    await running;
  } catch (fault) {
    if (![turn.steered, turn.plain].some((reply) => reply?.content || reply?.reasoning)) {
      chat.turns.splice(index, 1, ...replaced);
      const isUnsent = question !== replaced[0]?.question;
      setDraft([isUnsent && question, chat.draft].filter(Boolean).join("\n\n"));
      showChats();
      refresh();
    }
    throw fault;
  }
}

async function send() {
  await loaded();
  const question = byId("message").value.trim();
  if (work || !question) return;
  setDraft("");
  await ask(question);
}

// A turn in the middle starts a new chat, so that the later ones are not lost.
async function redo(turn, question) {
  await loaded();
  await stop();
  const { turns } = shown.chat;
  const index = turns.indexOf(turn);
  if (index === turns.length - 1) return ask(question, turns.splice(index));
  if (index < 0) return;
  await open(store.create(shown.chat, turns.slice(0, index)));
  await ask(question);
}

async function goOn(index, name) {
  await loaded();
  await stop();
  shown.chat.turns[index][name].finish = null;
  await run(side(shown.chat.turns, index, name));
}

export function startChat() {
  byId("composer").onsubmit = reporting(send);
  sendsOnEnter(byId("message"));
  byId("message").oninput = () => (shown.chat.draft = byId("message").value);
  // Stop takes the place of Send, where the second half of a double click would land.
  byId("stop").onclick = (event) => (event.detail === 0 || performance.now() - work?.began > DOUBLE_CLICK) && stop();
  addEventListener("keydown", (event) => event.key === "Escape" && !event.target.closest("dialog, .editing") && stop());
  byId("compare").onchange = byId("probe").onchange = () => {
    store.save(Object.assign(shown.chat, { compare: byId("compare").checked, probe: byId("probe").value }));
    refresh();
  };
  byId("chats").onchange = reporting(() => open(store.load(byId("chats").value)));
  byId("new-chat").onclick = reporting(async () => {
    await open(store.create(shown.chat));
    byId("message").focus();
  });
  byId("delete-chat").onclick = reporting(async () => {
    if (shown.chat.turns.length && !confirm("Delete this chat? That cannot be undone.")) return;
    await stop();
    store.remove(shown.chat);
    display(store.all()[0] ?? store.create(shown.chat));
  });
  // Only what changed here is written, or a tab left open would undo another's work.
  const keep = () => (work || shown.chat.draft !== (store.load(shown.chat.id)?.draft ?? "")) && store.save(shown.chat);
  addEventListener("pagehide", keep);
  document.addEventListener("visibilitychange", keep);
  addEventListener("storage", ({ key }) => {
    if (!store.isChatKey(key) || work) return;
    const changed = key.endsWith(shown.chat.id) && store.load(shown.chat.id);
    if (!changed) return showChats();
    // Turns that are the same stay the same objects, so that an edit under way is not lost.
    const turns = changed.turns.map((turn, n) => (JSON.stringify(turn) === JSON.stringify(shown.chat.turns[n]) ? shown.chat.turns[n] : turn));
    display({ ...changed, turns, draft: shown.chat.draft });
  });
  display(shown.chat);
  if (hasKeyboard) byId("message").focus();
}
