import { byId } from "./dom.js";

export class Unreachable extends Error {
  message = "The connection to the server was lost. Check that ggsteer serve is running, and try again.";
}

const lost = (fault) => (fault.name === "AbortError" ? fault : new Unreachable());

// Word processors curl quotes, and people copy the quotes around a key too.
const cleaned = (key) => key.replace(/[‘’]/g, "'").replace(/[“”„]/g, '"').replace(/^[\s"'«]+|[\s"'»]+$/g, "");

let asking = null;

// Requests that are refused together share one question.
function askForKey(wasWrong) {
  const dialog = byId("key-dialog");
  asking ??= new Promise((resolve, reject) => {
    byId("key-problem").textContent = wasWrong ? "The server did not accept that key." : "";
    dialog.returnValue = "";
    dialog.onsubmit = (event) => {
      const key = cleaned(byId("key").value);
      if (/^[ -~]+$/.test(key)) return sessionStorage.setItem("key", key);
      event.preventDefault();
      byId("key-problem").textContent = "A key has only ASCII letters, digits and signs. Check what was pasted.";
    };
    dialog.onclose = () => {
      asking = null;
      if (!dialog.returnValue) byId("enter-key").hidden = false;
      if (dialog.returnValue) resolve();
      else reject(new Error("This server needs its API key."));
    };
    dialog.showModal();
    byId("key").select();
  });
  return asking;
}

export async function request(path, body, { signal, method = body ? "POST" : "GET" } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { method, headers, body: body && JSON.stringify(body), signal }).catch((fault) => {
    throw lost(fault);
  });
  if (response.status === 401) {
    if (key === sessionStorage.getItem("key")) await askForKey(Boolean(key));
    return request(path, body, { signal, method });
  }
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (!error) throw new Unreachable(); // a proxy answered in its place
  const advice = error.code === "context_length_exceeded" ? " Or shorten the message, or start a new chat." : "";
  throw Object.assign(new Error(error.message + advice), { status: response.status });
}

export const json = async (...given) => (await request(...given)).json();

export async function* choices(body, signal) {
  const response = await request("chat/completions", { ...body, stream: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const part = await reader.read().catch((fault) => {
      throw lost(fault);
    });
    if (part.done) throw new Unreachable();
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.filter((event) => event.startsWith("data: ")).map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
}
