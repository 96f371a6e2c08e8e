// Chats live in this browser, each under a key of its own so that two tabs do not overwrite each other's.
//
// chat:  { id, changed, dials: {name: strength}, compare, probe, draft, turns: [turn] }
// turn:  { question, steered: reply, plain: reply, which is there once it has been compared }
// reply: { content, reasoning, steer: [{vector, strength}], seed, finish, probe, scores: [[text, score]] }
import { report } from "./dom.js";

const PREFIX = "ggsteer-chat-";

export const isChatKey = (key) => key?.startsWith(PREFIX);
export const load = (id) => JSON.parse(localStorage.getItem(PREFIX + id));
export const remove = (chat) => localStorage.removeItem(PREFIX + chat.id);

export const all = () =>
  Object.keys(localStorage)
    .filter(isChatKey)
    .map((key) => JSON.parse(localStorage.getItem(key)))
    .sort((a, b) => b.changed - a.changed);

export function save(chat) {
  try {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
  } catch {
    report("This browser has no room to keep this chat. Delete an older one to make room.");
  }
}

export function create({ dials = {}, compare = true, probe = "" } = {}, turns = []) {
  const id = `${Date.now().toString(36)}-${Math.random().toString(36).slice(2)}`;
  return structuredClone({ id, changed: Date.now(), dials, compare, probe, draft: "", turns });
}

// The chat that this tab shows.
export const shown = { chat: load(sessionStorage.getItem("chat")) ?? all()[0] ?? create() };

export function show(chat) {
  shown.chat = chat;
  sessionStorage.setItem("chat", chat.id);
}
