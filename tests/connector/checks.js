// Each exported function is one test of the browser connector; test_browser.py runs them.
import { connect, Disconnected, encodeFrame, FrameDecoder, pack, unpack } from "/zlink.js";

const SOON = { first: 5 };
const bytes = (hex) => Uint8Array.from(hex.match(/../g) ?? [], (pair) => parseInt(pair, 16));
const hex = (data) => Array.from(data, (byte) => byte.toString(16).padStart(2, "0")).join("");
const utf8 = (text) => new TextEncoder().encode(text);
const push = (name, body) => hex(encodeFrame({ kind: 1, codec: 1, name, payload: utf8(body) }));
const closing = (reason, text) => {
  const payload = Uint8Array.of(1, reason, 0, text.length, ...utf8(text));
  return hex(encodeFrame({ kind: 5, codec: 0, name: "session-closing", payload }));
};
const say = (client, ...frames) => client.request("Say", bytes(frames.join("")));

function same(got, wanted) {
  const [a, b] = [got, wanted].map((value) => JSON.stringify(value));
  if (a !== b) throw new Error(`got ${a}, wanted ${b}`);
}

async function fails(code, action) {
  try {
    await action();
  } catch (error) {
    same([error.code, error.message], [code, error.message]);
    return error;
  }
  throw new Error(`no ${code}`);
}

function decode(...chunks) {
  const [decoder, frames] = [new FrameDecoder(), []];
  for (const chunk of chunks) {
    decoder.feed(chunk);
    for (let frame; (frame = decoder.next());) frames.push(frame);
  }
  same(decoder.buffered, 0);
  return frames;
}

export async function validVectorsMatchByteForByte({ vectors }) {
  for (const { header, payload_hex, frame_hex } of vectors.valid) {
    const [frame] = decode(bytes(frame_hex));
    const { kind, codec, name, sequence, metadata, correlationId, flow, compressed } = frame;
    same(
      [kind, codec, name, compressed],
      [header.kind, header.codec, header.name, header.compressed],
    );
    same([sequence?.toString(), correlationId], [header.seq, header.correlation_id]);
    same([metadata, flow?.id, flow?.origin], [header.metadata, header.flow_id, header.flow_origin]);
    same(hex(frame.payload), payload_hex.slice(compressed ? 2 : 0));
    same(hex(encodeFrame(frame)), frame_hex);
  }
}

export async function framesSurviveAnySplit({ vectors }) {
  const wanted = vectors.valid.map((vector) => vector.frame_hex);
  const all = bytes(wanted.join(""));
  for (const size of [1, 2, 5, 7, 40, 333, all.length]) {
    const count = Math.ceil(all.length / size);
    const chunks = Array.from({ length: count }, (_, n) => all.subarray(n * size, n * size + size));
    same(
      decode(...chunks).map((frame) => hex(encodeFrame(frame))),
      wanted,
    );
  }
}

export async function invalidVectorsAreRefused({ vectors }) {
  for (const { frame_hex } of vectors.invalid) {
    await fails("ProtocolError", () => decode(bytes(frame_hex)));
  }
  await fails("ProtocolError", () => decode(bytes("000600010001")));
}

export async function compressedVectorsExpandWithinTheLimit({ vectors }) {
  for (const { packed_hex, plain_length, plain_sha256 } of vectors.compressed) {
    const plain = unpack(bytes(packed_hex), plain_length);
    same(hex(new Uint8Array(await crypto.subtle.digest("SHA-256", plain))), plain_sha256);
    same(pack(plain).length < plain_length / 4, true);
    await fails("ProtocolError", () => unpack(bytes(packed_hex), plain_length - 1));
  }
  for (const bad of ["0161", "8001", "4005", "4005ffff", "40051061090000", "c0ffffffff00"]) {
    await fails("ProtocolError", () => unpack(bytes(bad)));
  }
}

export async function compressionAgreesWithTheLz4Library() {
  const client = await connect("/");
  let seed = 1;
  const next = (below) => (seed = (seed * 48271) % 2147483647) % below;
  for (const size of [0, 1, 4, 11, 12, 13, 16, 17, 30, 270, 271, 1000, 20000, 65000]) {
    for (const letters of [1, 2, 16, 256]) {
      const body = Uint8Array.from({ length: size }, () => next(letters));
      same(hex(await client.request("Echo", body, { compress: true })) === hex(body), true);
    }
  }
  client.close();
}

export async function whatCannotBeSentIsRefusedAndTheSessionLives() {
  const client = await connect("/");
  await fails("CapacityExceeded", () => client.send("A", new Uint8Array(65537)));
  await fails("ProtocolError", () => client.send("$zlink.x"));
  await fails("ProtocolError", () => client.send("A", { x: NaN }));
  await fails("ProtocolError", () => client.send("A", {}, { metadata: { "a=": "" } }));
  await fails("ProtocolError", () => client.send("A", {}, { codec: "msgpack" }));
  const body = { id: 2n ** 63n, data: Uint8Array.of(255) };
  same(await client.request("Echo", body), { id: "9223372036854775808", data: "/w==" });
  client.close();
}

export async function aCodecCanBePluggedIn() {
  const msgpack = { encode: (n) => Uint8Array.of(n), decode: ([n], ...rest) => [n, ...rest] };
  const client = await connect("/", { codec: "msgpack", codecs: { msgpack } });
  same(await client.request("Small", 7), [7, "Small", true]);
  client.close();
}

export async function aBurstFarOverTheQueueLimitArrivesWholeAndInOrder() {
  const client = await connect("/", { maxUnread: 16 });
  const replied = client.request("Burst", { count: 4000 });
  let n = 0;
  for await (const packet of client) {
    same([packet.body.n, client.unread <= 16], [n++, true]);
    if (n % 500 === 0) await new Promise(setTimeout);
    if (n === 4000) break;
  }
  await replied;
  client.close();
}

export async function unreadPushesThatHoldUpACallerAreNamedAndKept() {
  const errors = [];
  const client = await connect("/", { maxUnread: 4, onError: (error) => errors.push(error.code) });
  const error = await fails("CapacityExceeded", () => client.request("Burst", { count: 9 }));
  same([error.message.includes("'Tick'"), errors], [true, ["CapacityExceeded"]]);
  for (let n = 0; n < 9; n++) same(await client.waitFor("Tick"), { n });
  client.ignore("Tick");
  await client.request("Burst", { count: 99 });
  same(client.unread, 0);
  client.close();
}

export async function aBacklogPastItsLimitEndsTheConnectionLoudly() {
  const errors = [];
  const onError = (error) => errors.push(error.code);
  const client = await connect("/", { maxUnread: 4, maxHeld: 100, reconnect: false, onError });
  client.send("Burst", { count: 99 });
  same([(await client.closed).text, errors], ["too many unread pushes", ["CapacityExceeded"]]);
}

export async function readersTakeWhatTheyAskForAndLeaveTheRest() {
  const errors = [];
  const client = await connect("/", { onError: (error) => errors.push(error.code) });
  const pushes = [
    ["A", "0"],
    ["B", "1"],
    ["A", "{"],
    ["A", "2"],
    ["C", "?"],
    ["C", "3"],
  ];
  await say(client, ...pushes.map((each) => push(...each)));
  await fails("ProtocolError", () => client.waitFor("A", { where: (n) => n > 0 }));
  same(await client.waitFor("A", { where: (n) => n > 0 }), 2);
  await fails("DeadlineExceeded", () => client.waitFor("D", { timeout: 1 }));
  const got = [];
  client.on("C", (n) => got.push(n))();
  await say(client, push("C", "4"));
  client.close();
  for await (const { name, body } of client) got.push(name + body);
  same([got, errors], [[3, "A0", "B1", "C4"], ["ProtocolError"]]);
}

export async function aLateOrAbortedRequestLeavesTheSessionUsable() {
  const client = await connect("/");
  await fails("DeadlineExceeded", () => client.request("Never", {}, { timeout: 1 }));
  const signal = AbortSignal.timeout(1);
  await fails(DOMException.TIMEOUT_ERR, () => client.request("Never", {}, { signal }));
  same(await client.request("Echo", [1], { timeout: Infinity }), [1]);
  client.close();
}

export async function itLogsInAgainUntilThatIsRefused() {
  let logins = 0;
  const [states, ends] = [[], []];
  const client = await connect("/", {
    reconnect: SOON,
    onConnected: (client) => (logins++, client.request("Login")),
    onDisconnected: (ended) => ends.push(ended.reason),
    onState: (state) => states.push(state),
    onError: () => {},
  });
  await client.request("FailLogin", { code: "Unavailable" });
  same((await fails("Unavailable", () => say(client, closing(4, "restart")))).mayHaveRun, true);
  same((await fails("Unavailable", () => client.send("A"))).isRetriable, true);
  await client.waitConnected();
  await client.request("FailLogin", { code: "Rejected" });
  client.send("Drop");
  same((await client.closed).cause.code, "Rejected");
  same([logins, ends], [4, ["ServerDrain", "TransportError"]]);
  same(states, ["connected", "reconnecting", "connected", "reconnecting", "closed"]);
}

export async function nothingOvertakesTheLoginAfterAReconnect() {
  let logins = 0;
  const client = await connect("/", {
    reconnect: SOON,
    onError: () => {},
    async onConnected(given) {
      await given.request("Login");
      if (++logins === 1) return;
      if (logins === 3) return client.request("Echo");
      same((await fails("Unavailable", () => client.send("A"))).isRetriable, true);
      await fails("Unavailable", () => client.request("Echo"));
      given.send("Say", bytes(push("A", "1")));
      same([await given.waitFor("A"), given.state, given.unread], [1, "reconnecting", 0]);
    },
  });
  await fails("Unavailable", () => client.request("Drop"));
  await client.waitConnected();
  client.send("Drop");
  same((await client.closed).cause.code, "InvalidOperation");
}

export async function aReplacedSessionStaysClosed() {
  const client = await connect("/", { reconnect: SOON });
  client.send("Say", bytes(push("A", "1") + closing(1, "replaced")));
  same([(await client.closed).replaced, client.state], [true, "closed"]);
  same(await client.waitFor("A"), 1);
  same((await fails("Unavailable", () => client.pushes().next())) instanceof Disconnected, true);
}

export async function anUndefinedOptionKeepsItsDefault() {
  const client = await connect("/", { reconnect: { first: undefined, longest: 10 } });
  await fails("Unavailable", () => client.request("Drop"));
  await client.waitConnected({ timeout: 20000 });
  client.close();
}

export async function badFramesAndSilenceEndTheConnection() {
  const garbled = await connect("/", { reconnect: false });
  garbled.send("Say", bytes("000600000000f10101000141"));
  same((await garbled.closed).reason, "ProtocolError");
  const muted = await connect("/", { reconnect: false, heartbeat: { interval: 10, timeout: 50 } });
  muted.send("Mute");
  same((await muted.closed).reason, "HeartbeatTimeout");
}

export async function nobodyListeningIsARetriableError({ deadPort }) {
  const error = await fails("Unavailable", () => connect(`ws://127.0.0.1:${deadPort}/?t=secret`));
  same([error.isRetriable, error.message.includes("secret")], [true, false]);
}
