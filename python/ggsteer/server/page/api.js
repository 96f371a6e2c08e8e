import { byId } from "./dom.js";

export async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.status === 401) {
    byId("key-dialog").showModal();
    await new Promise((resolve) => byId("key-dialog").addEventListener("close", resolve, { once: true }));
    sessionStorage.setItem("key", byId("key").value);
    return request(path, body, signal);
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export const json = async (path, body) => (await request(path, body)).json();

export async function* choices(body, signal) {
  const response = await request("chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
}
