// What the model is asked, and the replies as they arrive. Nothing here touches the page.
import { choices } from "./api.js";
import { isOffered } from "./dials.js";

const MOST_TOKENS = 2048;

export const newReply = (steer, probe, seed = Math.floor(Math.random() * 2 ** 31)) =>
  ({ content: "", reasoning: "", steer, seed, finish: null, probe, scores: [] });

// A reply imitates those before it, so one that had no dial is unsteered only if they had none either.
export const isUnsteered = (turns, index) => turns.slice(0, index + 1).every((turn) => !turn.steered.steer.length);

const known = (steer) => steer.filter(({ vector }) => isOffered(vector));
const message = ({ content, reasoning }) => ({ role: "assistant", content, reasoning_content: reasoning });

function messages(turns, index, side) {
  return turns.slice(0, index + 1).flatMap((turn, n) => {
    const reply = turn[isUnsteered(turns, n) ? "steered" : side];
    const question = { role: "user", content: turn.question };
    // An earlier turn keeps the steering that it was written under, so moving a dial rereads nothing.
    if (n < index) return [question, { ...message(reply), steer: known(reply.steer) }];
    return reply.content || reply.reasoning ? [question, message(reply)] : [question];
  });
}

// Writes one side of a turn, or goes on with what it has.
export async function write(turns, index, side, signal, grown) {
  const reply = turns[index][side];
  const { seed, probe } = reply;
  const options = { steer: known(reply.steer), seed, max_tokens: MOST_TOKENS, watch: probe ? [probe] : [] };
  reply.finish = null;
  for await (const { delta, watch = [], finish_reason } of choices({ messages: messages(turns, index, side), ...options }, signal)) {
    reply.reasoning += delta.reasoning_content ?? "";
    reply.content += delta.content ?? "";
    reply.scores.push(...watch.filter(({ text }) => text).map(({ text, scores }) => [text, Number(scores[probe].toFixed(2))]));
    reply.finish = finish_reason;
    grown(reply);
  }
}

// The unsteered side has a conversation of its own, so the turns that it missed are written first.
export async function writePlain(turns, signal, grown) {
  for (const [index, turn] of turns.entries()) {
    if (isUnsteered(turns, index) || turn.plain?.content || turn.plain?.finish) continue;
    turn.plain ??= newReply([], turn.steered.probe, turn.steered.seed);
    grown(turn.plain);
    await write(turns, index, "plain", signal, grown);
  }
}
