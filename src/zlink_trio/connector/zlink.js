// @ts-check
/**
 * The browser connector of zlink-trio: ZLink's STREAM protocol over WebSocket.
 *
 *     const client = await connect("/stream", { onConnected: (c) => c.request("Login", me) });
 *     client.on("Said", (said) => show(said.text));
 *     await client.request("Enter", { room: "general" });
 *
 * From top to bottom: errors, LZ4, frames, codecs, the inbox, one link, the connector.
 * @module
 */

/**
 * @typedef {object} Frame
 * @property {number} kind
 * @property {number} codec
 * @property {string} name
 * @property {Uint8Array} payload Plain, even if `compressed`.
 * @property {bigint} [sequence]
 * @property {Record<string, string>} [metadata]
 * @property {string} [correlationId]
 * @property {{id: string, origin: number}} [flow]
 * @property {boolean} [compressed]
 *
 * @typedef {"raw" | "json" | "msgpack" | "protobuf"} CodecName
 * @typedef {"connecting" | "connected" | "reconnecting" | "closed"} State
 *
 * @typedef {object} Codec `name` is the packet's; for a reply, that of its request.
 * @property {(body: any, name: string) => Uint8Array} encode
 * @property {(payload: Uint8Array, name: string, isReply: boolean) => any} decode
 *
 * @typedef {object} SendOptions
 * @property {CodecName} [codec] By default raw for a `Uint8Array`, else the connector's `codec`.
 * @property {Record<string, string>} [metadata]
 * @property {boolean} [compress]
 *
 * @typedef {object} WaitOptions
 * @property {number} [timeout] Milliseconds.
 * @property {AbortSignal} [signal]
 *
 * @typedef {object} Options All times are in milliseconds.
 * @property {(client: Connector) => unknown} [onConnected] Logs in, on every connection. Until
 *   it has finished, only the `client` that it is given can send.
 * @property {(ended: Disconnected) => void} [onDisconnected]
 * @property {(state: State, client: Connector) => void} [onState]
 * @property {(error: unknown) => void} [onError] Errors that no call can throw.
 * @property {boolean | {first?: number, longest?: number, attempts?: number}} [reconnect]
 * @property {boolean | {interval?: number, timeout?: number}} [heartbeat]
 * @property {CodecName} [codec]
 * @property {{[name in CodecName]?: Codec}} [codecs]
 * @property {number} [connectTimeout]
 * @property {number} [requestTimeout]
 * @property {number} [waitTimeout]
 * @property {number} [maxPayload]
 * @property {number} [maxUnread]
 * @property {number} [maxHeld] Bytes that may wait behind a full inbox.
 * @property {number} [maxUnsent]
 */

const MAX_PAYLOAD = 64 * 1024;
const JAM_MS = 2000;
const STEADY_MS = 1000;
const PASSING = ["Unavailable", "CapacityExceeded", "DeadlineExceeded", "ShuttingDown"];
// prettier-ignore
const CLOSE_REASONS = [
  "ClientClose", "IdleTimeout", "HeartbeatTimeout", "ServerDrain", "ProtocolError", "TransportError",
];

/** A failed call. `code` is the error kind, such as "NotFound" or "Rejected". */
export class ZLinkError extends Error {
  /** @param {string} code @param {string} message */
  constructor(code, message, mayHaveRun = false) {
    super(message);
    this.name = "ZLinkError";
    this.code = code;
    this.mayHaveRun = mayHaveRun;
  }

  /** Whether the cause is passing and the call surely did not run. */
  get isRetriable() {
    return PASSING.includes(this.code) && !this.mayHaveRun;
  }
}

/** The connection ended. `reason` and `text` are the server's, if it sent a notice. */
export class Disconnected extends ZLinkError {
  /** @param {string} reason */
  constructor(reason, text = "", mayHaveRun = false) {
    super("Unavailable", `disconnected (${text ? `${reason}: ${text}` : reason})`, mayHaveRun);
    this.reason = reason;
    this.text = text;
    /** Whether a newer session took over this one's actor. */
    this.replaced = text === "replaced";
  }
}

/** @type {(holds: unknown, message: string) => asserts holds} */
function check(holds, message) {
  if (!holds) throw new ZLinkError("ProtocolError", message);
}

// ---- LZ4 ----

const WIDTHS = [0, 1, 2, 4];

/** Compress a payload, or store it if that would not make it smaller. @param {Uint8Array} plain */
export function pack(plain) {
  if (!plain.length) return plain;
  const block = compressBlock(plain);
  const saved = plain.length - block.length;
  const code = saved <= 0xff ? 1 : saved <= 0xffff ? 2 : 3;
  if (saved <= WIDTHS[code]) return join([[0], plain]);
  return join([[code << 6], bigEndian(saved, WIDTHS[code]).reverse(), block]);
}

/** Undo `pack`, checking the size before allocating it. @param {Uint8Array} packed */
export function unpack(packed, maxBytes = MAX_PAYLOAD) {
  if (!packed.length) return packed;
  const start = 1 + WIDTHS[packed[0] >> 6];
  check(!(packed[0] & 7) && start <= packed.length, "the compressed payload has a bad size field");
  const saved = packed.subarray(1, start).reduceRight((sum, byte) => sum * 256 + byte, 0);
  const size = saved + packed.length - start;
  check(size <= maxBytes, `the payload expands to ${size} bytes; the limit is ${maxBytes}`);
  return saved ? expandBlock(packed.subarray(start), size) : packed.subarray(start);
}

/** @param {Uint8Array} plain */
function compressBlock(plain) {
  const out = new Uint8Array(plain.length + Math.ceil(plain.length / 255) + 16);
  const view = new DataView(plain.buffer, plain.byteOffset, plain.length);
  const seen = new Int32Array(4096).fill(-1);
  let size = 0;
  let anchor = 0;
  const putExcess = (/** @type {number} */ count) => {
    if (count < 15) return;
    for (count -= 15; count >= 255; count -= 255) out[size++] = 255;
    out[size++] = count;
  };
  const putLiterals = (/** @type {number} */ end, /** @type {number} */ matchCount) => {
    out[size++] = (Math.min(end - anchor, 15) << 4) | Math.min(matchCount, 15);
    putExcess(end - anchor);
    out.set(plain.subarray(anchor, end), size);
    size += end - anchor;
  };
  // The format ends in 5 literals, and its last match starts at least 12 bytes before the end.
  for (let at = 0; at + 12 <= plain.length;) {
    const word = view.getUint32(at);
    const slot = Math.imul(word, 0x9e3779b1) >>> 20;
    const from = seen[slot];
    seen[slot] = at;
    if (from < 0 || at - from > 0xffff || view.getUint32(from) !== word) {
      at++;
      continue;
    }
    let length = 4;
    while (at + length < plain.length - 5 && plain[from + length] === plain[at + length]) length++;
    putLiterals(at, length - 4);
    out[size++] = at - from;
    out[size++] = (at - from) >> 8;
    putExcess(length - 4);
    anchor = at += length;
  }
  putLiterals(plain.length, 0);
  return out.subarray(0, size);
}

/** @param {Uint8Array} block @param {number} size */
function expandBlock(block, size) {
  const fault = "the compressed payload is not an LZ4 block of the stated size";
  const input = new Reader(block, fault);
  const plain = new Uint8Array(size);
  const withExcess = (/** @type {number} */ count) => {
    for (let more = count === 15 ? 255 : 0; more === 255; count += more) more = input.number(1);
    return count;
  };
  for (let at = 0; ;) {
    const token = input.number(1);
    const literals = input.take(withExcess(token >> 4));
    check(at + literals.length <= size, fault);
    plain.set(literals, at);
    at += literals.length;
    if (input.done) {
      check(at === size, fault);
      return plain;
    }
    const distance = input.number(1) + 256 * input.number(1);
    const end = at + 4 + withExcess(token & 15);
    check(distance > 0 && distance <= at && end <= size, fault);
    for (; at < end; at++) plain[at] = plain[at - distance];
  }
}

// ---- Frames ----

const [SEND, REQUEST, RESPONSE, ERROR, CONTROL] = [1, 2, 3, 4, 5];
const [SEQUENCE, METADATA, COMPRESSED, CORRELATION, FLOW] = [1, 2, 4, 8, 16];
const MARKER = 0xf2;
/** @type {CodecName[]} */
const CODEC_NAMES = ["raw", "json", "msgpack", "protobuf"];
const FLOW_ID = /^[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/;
const METADATA_KEY = /^[ -<>-~]{1,255}$/;
const EMPTY = new Uint8Array(0);
const toUtf8 = new TextEncoder();
const fromUtf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

class Reader {
  #at = 0;

  /** @param {Uint8Array} bytes */
  constructor(bytes, fault = "the header ends inside its fields") {
    this.bytes = bytes;
    this.fault = fault;
  }

  get done() {
    return this.#at === this.bytes.length;
  }

  /** @param {number} size */
  take(size) {
    check(this.#at + size <= this.bytes.length, this.fault);
    return this.bytes.subarray(this.#at, (this.#at += size));
  }

  /** @param {number} width */
  number(width) {
    check(this.#at + width <= this.bytes.length, this.fault);
    let value = 0;
    while (width--) value = value * 256 + this.bytes[this.#at++];
    return value;
  }

  /** @param {number} size */
  text(size) {
    const bytes = this.take(size);
    try {
      return fromUtf8.decode(bytes);
    } catch {
      throw new ZLinkError("ProtocolError", "the frame has text that is not UTF-8");
    }
  }
}

/** @param {ArrayLike<number>[]} parts */
function join(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  parts.reduce((at, part) => (whole.set(part, at), at + part.length), 0);
  return whole;
}

/** @param {number} value @param {number} width */
function bigEndian(value, width) {
  return [value >>> 24, (value >>> 16) & 255, (value >>> 8) & 255, value & 255].slice(4 - width);
}

/** @param {string} text @param {number} width @param {string} what */
function sized(text, width, what) {
  check(typeof text === "string", `${what} must be a string`);
  const bytes = toUtf8.encode(text);
  check(bytes.length < 256 ** width, `${what} takes more than ${256 ** width - 1} bytes`);
  return [bigEndian(bytes.length, width), bytes];
}

/** The rules that hold for a header both ways. @param {Frame} frame @param {number} flags */
function checkHeader({ kind, codec, name, sequence, flow }, flags) {
  check(kind >= SEND && kind <= CONTROL, `unknown frame kind ${kind}`);
  check(codec in CODEC_NAMES, `unknown codec ${codec}`);
  check(flags < FLOW * 2, "unknown flag");
  check(sequence === undefined || (sequence > 0n && sequence < 1n << 64n), "bad sequence number");
  check(sequence || (kind !== REQUEST && kind !== RESPONSE), "the sequence number is missing");
  check(!sequence || kind !== SEND, "a one-way packet cannot have a sequence number");
  check(kind !== ERROR || codec === 1, "an error frame must be JSON");
  check(kind !== CONTROL || !(codec || flags), "a control frame must be raw and have no flags");
  check(!name === (kind === RESPONSE || kind === ERROR), "a packet needs a name, a reply has none");
  check(kind === CONTROL || !name.startsWith("$zlink."), "the prefix '$zlink.' is reserved");
  check(!flow || (FLOW_ID.test(flow.id) && flow.origin >= 1 && flow.origin <= 4), "bad flow");
}

/** Write one whole frame, or throw what a receiver would refuse it for. @param {Frame} frame */
export function encodeFrame(frame, maxPayload = MAX_PAYLOAD) {
  const { kind, codec, name, sequence, metadata = {}, correlationId, flow } = frame;
  const payload = frame.compressed ? pack(frame.payload) : frame.payload;
  const size = Math.max(payload.length, frame.payload.length);
  if (size > maxPayload) {
    const message = `packet '${name}' takes ${size} bytes; the limit is ${maxPayload}`;
    throw new ZLinkError("CapacityExceeded", message);
  }
  let flags = frame.compressed ? COMPRESSED : 0;
  /** @type {ArrayLike<number>[]} */
  const fields = [];
  if (sequence !== undefined) {
    flags |= SEQUENCE;
    fields.push(bigEndian(Number(sequence >> 32n), 4), bigEndian(Number(sequence % 2n ** 32n), 4));
  }
  fields.push(...sized(name, 1, "a packet name"));
  const entries = Object.entries(metadata);
  if (entries.length) {
    flags |= METADATA;
    const pairs = entries.flatMap(([key, value]) => {
      check(METADATA_KEY.test(key), `metadata '${key}': a key is printable ASCII, without '='`);
      return [...sized(key, 1, "a key"), ...sized(value, 2, `metadata '${key}'`)];
    });
    const block = join([[entries.length], ...pairs]);
    check(block.length <= 1024, `metadata takes ${block.length} bytes; the limit is 1024`);
    fields.push(bigEndian(block.length, 2), block);
  }
  if (correlationId !== undefined) {
    flags |= CORRELATION;
    fields.push(...sized(correlationId, 1, "a correlation id"));
  }
  if (flow) {
    flags |= FLOW;
    fields.push(toUtf8.encode(flow.id), [flow.origin]);
  }
  checkHeader(frame, flags);
  const headerSize = fields.reduce((sum, field) => sum + field.length, 4);
  const lengths = [bigEndian(headerSize, 2), bigEndian(payload.length, 4)];
  return join([...lengths, [MARKER, kind, codec, flags], ...fields, payload]);
}

/** Frames out of bytes that may be split anywhere: `feed`, then `next` until it gives nothing. */
export class FrameDecoder {
  /** @type {Uint8Array[]} */
  #chunks = [];
  #first = 0;
  #need = 6;
  /** How many bytes were fed and not yet handed out. */
  buffered = 0;

  constructor(maxPayload = MAX_PAYLOAD) {
    this.maxPayload = maxPayload;
  }

  /** @param {Uint8Array} bytes */
  feed(bytes) {
    if (bytes.length) this.#chunks.push(bytes);
    this.buffered += bytes.length;
  }

  /** @returns {Frame | undefined} */
  next() {
    if (this.buffered < this.#need) return;
    const lengths = new Reader(this.#front(6));
    const [headerSize, size] = [lengths.number(2), lengths.number(4)];
    check(size <= this.maxPayload, `a payload of ${size} bytes is over the limit`);
    const end = (this.#need = 6 + headerSize + size);
    if (this.buffered < end) return;
    const bytes = this.#front(end);
    if (bytes.length > end) this.#chunks[this.#first] = bytes.subarray(end);
    else if (++this.#first * 2 >= this.#chunks.length) {
      this.#chunks.splice(0, this.#first);
      this.#first = 0;
    }
    this.buffered -= end;
    this.#need = 6;
    return this.#parse(new Reader(bytes.subarray(6, end - size)), bytes.slice(end - size, end));
  }

  /** The first chunk, joined with the next ones until it has `size` bytes. @param {number} size */
  #front(size) {
    const start = this.#first;
    for (let have = this.#chunks[start].length; have < size;) {
      have += this.#chunks[++this.#first].length;
    }
    if (this.#first > start) {
      this.#chunks[this.#first] = join(this.#chunks.slice(start, this.#first + 1));
    }
    return this.#chunks[this.#first];
  }

  /** @param {Reader} header @param {Uint8Array} payload */
  #parse(header, payload) {
    const [marker, kind, codec, flags] = header.take(4);
    check(marker === MARKER, "a header has the wrong marker");
    /** @type {Frame} */
    const frame = { kind, codec, name: "", payload };
    if (flags & SEQUENCE) {
      frame.sequence = (BigInt(header.number(4)) << 32n) + BigInt(header.number(4));
    }
    frame.name = header.text(header.number(1));
    if (flags & METADATA) frame.metadata = readMetadata(new Reader(header.take(header.number(2))));
    if (flags & CORRELATION) frame.correlationId = header.text(header.number(1));
    if (flags & FLOW) frame.flow = { id: header.text(36), origin: header.number(1) };
    check(header.done, "the header has bytes left over");
    checkHeader(frame, flags);
    if (flags & COMPRESSED) {
      frame.payload = unpack(payload, this.maxPayload);
      frame.compressed = true;
    }
    return frame;
  }
}

/** @param {Reader} block */
function readMetadata(block) {
  const entries = new Map();
  for (let count = block.number(1); count > 0; count--) {
    const key = block.text(block.number(1));
    check(METADATA_KEY.test(key) && !entries.has(key), "a metadata key is bad or repeated");
    entries.set(key, block.text(block.number(2)));
  }
  check(block.done, "the header has bytes left over");
  return Object.fromEntries(entries);
}

/** @param {Uint8Array} payload */
function readClosing(payload) {
  const fault = "the closing notice is malformed";
  const notice = new Reader(payload, fault);
  const [version, reason] = notice.take(2);
  const text = notice.text(notice.number(2));
  check(version === 1 && CLOSE_REASONS[reason - 1] && notice.done && payload.length <= 516, fault);
  return new Disconnected(CLOSE_REASONS[reason - 1], text);
}

/** The wire does not say whether the handler ran, so it may have. @param {Uint8Array} payload */
function readError(payload) {
  try {
    const { code, message } = JSON.parse(fromUtf8.decode(payload));
    check(typeof code === "string" && typeof message === "string", "");
    return new ZLinkError(code, message, true);
  } catch {
    return new ZLinkError("ProtocolError", "the server sent an error without a code", true);
  }
}

const [PING_NAME, PONG_NAME] = ["$zlink.heartbeat.ping", "$zlink.heartbeat.pong"];
const PING = encodeFrame({ kind: CONTROL, codec: 0, name: PING_NAME, payload: EMPTY });
const PONG = encodeFrame({ kind: CONTROL, codec: 0, name: PONG_NAME, payload: EMPTY });

// ---- Codecs ----

/** JSON has no NaN, and a silent `null` would hide it. @param {string} key @param {any} value */
function jsonValue(key, value) {
  check(typeof value !== "number" || Number.isFinite(value), `${key}: JSON cannot hold ${value}`);
  if (value instanceof Uint8Array)
    return btoa(value.reduce((s, b) => s + String.fromCharCode(b), ""));
  return typeof value === "bigint" ? String(value) : value;
}

/** @type {{[name in CodecName]?: Codec}} */
const BUILT_IN_CODECS = {
  raw: {
    encode(body) {
      check(body instanceof Uint8Array, "a raw body must be a Uint8Array");
      return body;
    },
    decode: (payload) => payload,
  },
  json: {
    encode: (body) => toUtf8.encode(JSON.stringify(body, jsonValue)),
    decode: (payload) => JSON.parse(fromUtf8.decode(payload).replace(/^\uFEFF/, "") || "null"),
  },
};

/** @param {Settings} settings @param {CodecName} name */
function codecNamed(settings, name) {
  const codec = settings.codecs[name];
  check(codec, `there is no '${name}' codec; pass one in the option 'codecs'`);
  return codec;
}

/** @param {Settings} settings @param {Frame} frame @param {string} name */
function decodeBody(settings, { kind, codec, payload }, name) {
  try {
    return codecNamed(settings, CODEC_NAMES[codec]).decode(payload, name, kind === RESPONSE);
  } catch (cause) {
    const error = new ZLinkError("ProtocolError", `cannot decode '${name}': ${cause}`, true);
    throw Object.assign(error, { cause });
  }
}

// ---- The inbox ----

/** One push. Its `body` is decoded on first use. */
export class Packet {
  #decode;
  /** @type {[any] | undefined} */
  #body;

  /** @param {Frame} frame @param {() => any} decode */
  constructor(frame, decode) {
    this.name = frame.name;
    this.codec = CODEC_NAMES[frame.codec];
    this.payload = frame.payload;
    this.metadata = frame.metadata ?? {};
    this.#decode = decode;
  }

  get body() {
    return (this.#body ??= [this.#decode()])[0];
  }
}

/** Like `setTimeout`, but a time too long for it means never. @param {() => void} action @param {number} ms */
function after(ms, action) {
  return ms < 2 ** 31 ? setTimeout(action, ms) : undefined;
}

/** A promise that `signal` or `timeout` may end early. It stays in `waits` until it is settled. */
class Wait {
  /**
   * @param {Map<any, Wait>} waits @param {unknown} key
   * @param {WaitOptions} options @param {string} [late] The message of a timeout.
   */
  constructor(waits, key, { timeout = Infinity, signal }, late = "") {
    /** @type {(value: any) => void} */
    this.resolve = () => {};
    /** @type {(error: unknown) => void} */
    this.reject = () => {};
    const abort = () => this.reject(signal?.reason);
    const timer = after(timeout, () => this.reject(new ZLinkError("DeadlineExceeded", late, true)));
    const leave = () => {
      waits.delete(key);
      clearTimeout(timer);
      signal?.removeEventListener("abort", abort);
    };
    /** @type {Promise<any>} */
    this.promise = new Promise((resolve, reject) => {
      this.resolve = (value) => (leave(), resolve(value));
      this.reject = (error) => (leave(), reject(error));
    });
    signal?.addEventListener("abort", abort);
    waits.set(key, this);
  }
}

/** Pushes that nobody has taken yet. When it is full, the link holds back what follows. */
class Inbox {
  /** @type {Packet[]} */
  packets = [];
  /** @type {Map<(packet: Packet) => boolean, Wait>} Keyed by what each reader wants. */
  #readers = new Map();
  /** @type {Map<string, Set<(packet: Packet) => void>>} */
  #listeners = new Map();
  /** @type {Disconnected | undefined} */
  #ended;
  onRoom = () => {};

  /** @param {number} limit */
  constructor(limit) {
    this.limit = limit;
  }

  /** @param {string} name @param {(packet: Packet) => void} listener */
  listen(name, listener) {
    const listeners = this.#listeners.get(name) ?? new Set();
    this.#listeners.set(name, listeners.add(listener));
    const unread = this.packets.filter((packet) => packet.name === name);
    this.packets = this.packets.filter((packet) => packet.name !== name);
    unread.forEach(listener);
    queueMicrotask(this.onRoom);
    return () => void listeners.delete(listener);
  }

  /** Take a push, unless there is no room for it. @param {Packet} packet */
  offer(packet) {
    const listeners = [...(this.#listeners.get(packet.name) ?? [])];
    for (const listener of listeners) listener(packet);
    if (listeners.length) return true;
    for (const [wants, reader] of this.#readers) {
      try {
        if (wants(packet)) return (reader.resolve(packet), true);
      } catch (error) {
        reader.reject(error);
      }
    }
    return this.packets.length < this.limit && this.packets.push(packet) > 0;
  }

  /**
   * @param {(packet: Packet) => boolean} wants @param {WaitOptions} options @param {string} [late]
   * @returns {Promise<Packet>}
   */
  async take(wants, options, late) {
    options.signal?.throwIfAborted();
    if (this.packets.length >= this.limit) queueMicrotask(this.onRoom);
    const index = this.packets.findIndex(wants);
    if (index >= 0) return this.packets.splice(index, 1)[0];
    if (this.#ended) throw this.#ended;
    const key = (/** @type {Packet} */ packet) => wants(packet);
    return new Wait(this.#readers, key, options, late).promise;
  }

  /** @param {ZLinkError} error */
  fail(error) {
    for (const reader of this.#readers.values()) reader.reject(error);
  }

  /** @param {Disconnected} ended */
  end(ended) {
    this.fail((this.#ended = ended));
  }
}

// ---- One link ----

/** One WebSocket, from its first frame to its last. */
class Link {
  /** @type {Disconnected | undefined} */
  ended;
  /** @type {Map<bigint | undefined, Wait>} */
  calls = new Map();
  /** What is thrown at those who would overtake the login. */
  tooEarly = new Disconnected("TransportError", "not logged in again yet");
  #settings;
  #inbox;
  #decoder;
  /** @type {Packet | undefined} The push that found the inbox full. */
  #held;
  #silence = 0;
  /** @type {ReturnType<typeof after>} */
  #pulse;
  /** @type {ReturnType<typeof after>} */
  #jam;
  /** @type {(ended: Disconnected) => void} */
  #finish = () => {};

  /** @param {string} url @param {Settings} settings @param {Inbox} inbox */
  constructor(url, settings, inbox) {
    this.#settings = settings;
    this.#inbox = inbox;
    this.#decoder = new FrameDecoder(settings.maxPayload);
    inbox.onRoom = () => this.#read();
    const socket = (this.socket = new WebSocket(url));
    socket.binaryType = "arraybuffer";
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = () => this.#read();
    /** @type {Promise<Disconnected>} */
    this.finished = new Promise((resolve) => (this.#finish = resolve));
    /** @type {Promise<void>} */
    this.opened = new Promise((resolve, reject) => {
      const where = url.split("?")[0]; // The query may hold a token.
      this.finished.then(() => reject(new ZLinkError("Unavailable", `cannot connect to ${where}`)));
      this.#pulse = after(settings.connectTimeout, () => {
        reject(new ZLinkError("DeadlineExceeded", `cannot connect to ${where} in time`));
      });
      socket.onopen = () => {
        clearTimeout(this.#pulse);
        this.#pulse = after(settings.heartbeat.interval, () => this.#beat());
        resolve();
      };
    });
  }

  /** @param {Disconnected} ended */
  end(ended) {
    if (this.ended) return;
    this.ended = ended;
    clearTimeout(this.#pulse);
    clearTimeout(this.#jam);
    this.socket.close(1000);
    this.#failCalls(new Disconnected(ended.reason, ended.text, true));
    this.#finish(ended);
  }

  /** Counts silence in beats, since a hidden tab's timers run late. */
  #beat() {
    const { interval, timeout } = this.#settings.heartbeat;
    if (this.#silence * interval >= timeout) {
      return this.end(new Disconnected("HeartbeatTimeout", `nothing came for ${timeout} ms`));
    }
    this.#silence = this.#held ? 0 : this.#silence + 1;
    this.#sendControl(PING);
    this.#pulse = after(interval, () => this.#beat());
  }

  /** @param {typeof PING} frame */
  #sendControl(frame) {
    const { readyState, bufferedAmount } = this.socket;
    if (readyState === WebSocket.OPEN && bufferedAmount <= this.#settings.maxUnsent) {
      this.socket.send(frame);
    }
  }

  /** @param {ArrayBuffer | string} data */
  #receive(data) {
    if (typeof data === "string")
      return this.end(new Disconnected("ProtocolError", "a text message"));
    this.#silence = 0;
    this.#decoder.feed(new Uint8Array(data));
    this.#read();
    // A page cannot stop reading its socket, so this is where a reader that stays behind ends.
    if (this.#held && this.#decoder.buffered > this.#settings.maxHeld) {
      this.#settings.onError(this.#jamError());
      this.end(new Disconnected("TransportError", "too many unread pushes"));
    }
  }

  #read() {
    if (this.ended || (this.#held && !this.#inbox.offer(this.#held))) return;
    this.#held = undefined;
    clearTimeout(this.#jam);
    try {
      for (let frame; !this.#held && !this.ended && (frame = this.#decoder.next());) {
        this.#take(frame);
      }
    } catch (error) {
      this.end(new Disconnected("ProtocolError", /** @type {Error} */ (error).message));
    }
    if (this.#held) this.#watchJam(true);
    else if (this.socket.readyState === WebSocket.CLOSED) {
      this.end(new Disconnected("TransportError", "the connection closed"));
    }
  }

  /** @param {Frame} frame */
  #take(frame) {
    const { kind, name, sequence, payload } = frame;
    check(kind !== REQUEST, "a server cannot send requests");
    if (kind === SEND) {
      const packet = new Packet(frame, () => decodeBody(this.#settings, frame, name));
      if (!this.#inbox.offer(packet)) this.#held = packet;
    } else if (kind === RESPONSE) this.calls.get(sequence)?.resolve(frame);
    else if (kind === ERROR && sequence) this.calls.get(sequence)?.reject(readError(payload));
    else if (kind === ERROR) this.#settings.onError(readError(payload));
    else if (name === PING_NAME) this.#sendControl(PONG);
    else if (name === "session-closing") this.end(readClosing(payload));
  }

  /** @param {boolean} report */
  #watchJam(report) {
    this.#jam = after(JAM_MS, () => {
      const error = this.#jamError();
      this.#watchJam(false);
      this.#failCalls(error);
      this.#inbox.fail(error);
      if (report) this.#settings.onError(error);
    });
  }

  #jamError() {
    const { limit, packets } = this.#inbox;
    const cause = `${limit} pushes are unread, '${packets[0]?.name}' first, and hold up the rest`;
    return new ZLinkError("CapacityExceeded", `${cause}; read or ignore() them`, true);
  }

  /** @param {ZLinkError} error */
  #failCalls(error) {
    for (const call of this.calls.values()) call.reject(error);
  }
}

// ---- The connector ----

/** @param {Options} options */
function settingsOf(options) {
  const { reconnect = true, heartbeat = true, onError = console.error } = options;
  const retry = reconnect === true ? {} : reconnect || { attempts: 0 };
  const pulse = heartbeat === true ? {} : heartbeat || { interval: Infinity };
  const { first = 250, longest = 5000, attempts = Infinity } = retry;
  const { interval = 1000, timeout = 5000 } = pulse;
  const settings = {
    onConnected: options.onConnected,
    onDisconnected: guarded(options.onDisconnected, onError),
    onState: guarded(options.onState, onError),
    onError: guarded(onError, console.error),
    reconnect: { first, longest, attempts },
    heartbeat: { interval, timeout },
    codec: options.codec ?? "json",
    codecs: { ...BUILT_IN_CODECS, ...options.codecs },
    connectTimeout: options.connectTimeout ?? 5000,
    requestTimeout: options.requestTimeout ?? 30000,
    waitTimeout: options.waitTimeout ?? 5000,
    maxPayload: options.maxPayload ?? MAX_PAYLOAD,
    maxUnread: options.maxUnread ?? 1024,
    maxHeld: options.maxHeld ?? 16 * 1024 * 1024,
    maxUnsent: options.maxUnsent ?? 1024 * 1024,
  };
  const unknown = Object.keys(options).find((name) => !(name in settings));
  if (unknown) throw new TypeError(`connect() has no option '${unknown}'`);
  return settings;
}

/** @typedef {ReturnType<typeof settingsOf>} Settings */

/**
 * Calls the application. A fault of its own is reported and ends nothing.
 * @template {any[]} A
 * @param {((...values: A) => unknown) | undefined} callback
 * @param {(error: unknown) => void} onError
 */
function guarded(callback, onError) {
  return (/** @type {A} */ ...values) => {
    try {
      const result = callback?.(...values);
      if (result instanceof Promise) result.catch(onError);
    } catch (error) {
      onError(error);
    }
  };
}

/** A session with a stream node, made by `connect`. Nothing is ever sent twice. */
export class Connector {
  /** @type {State} */
  state = "connecting";
  /** @type {Disconnected | undefined} Why the last connection ended; `cause` is why it gave up. */
  disconnect;
  #url;
  #settings;
  #inbox;
  /** @type {Link | undefined} */
  #link;
  #sequence = 0n;
  #closedHere = false;
  #doublings = 0;
  /** @type {Map<unknown, Wait>} */
  #awaitingConnection = new Map();
  /** @type {ReturnType<typeof after>} */
  #retry;
  /** @type {(ended: Disconnected) => void} */
  #onClosed = () => {};

  /** @param {string | URL} url @param {Options} options */
  constructor(url, options) {
    const address = new URL(url, globalThis.location?.href);
    this.#url = address.href.split("#")[0].replace(/^http/, "ws");
    this.#settings = settingsOf(options);
    this.#inbox = new Inbox(this.#settings.maxUnread);
    /** @type {Promise<Disconnected>} Settles once it has closed for good. */
    this.closed = new Promise((resolve) => (this.#onClosed = resolve));
  }

  /** @param {string | URL} url @param {Options} options */
  static async open(url, options) {
    const client = new Connector(url, options);
    try {
      await client.#attempt();
    } catch (error) {
      client.close();
      throw error;
    }
    return client;
  }

  /** How many pushes wait to be read. */
  get unread() {
    return this.#inbox.packets.length;
  }

  /**
   * Send a request and return the decoded reply, or throw a `ZLinkError`.
   * @param {string} name @param {any} [body] @param {SendOptions & WaitOptions} [options]
   * @returns {Promise<any>}
   */
  request(name, body, options) {
    return this.#request(undefined, name, body, options);
  }

  /**
   * @param {Link | undefined} login @param {string} name @param {any} [body]
   * @param {SendOptions & WaitOptions} [options]
   */
  async #request(login, name, body = {}, options = {}) {
    const { signal, timeout = this.#settings.requestTimeout } = options;
    signal?.throwIfAborted();
    const sequence = ++this.#sequence;
    const { calls } = this.#write(login, REQUEST, name, body, options, sequence);
    const call = new Wait(calls, sequence, { signal, timeout }, `no reply to '${name}' in time`);
    return decodeBody(this.#settings, await call.promise, name);
  }

  /**
   * Queue a one-way packet. Throws while disconnected, or `maxUnsent` behind.
   * @param {string} name @param {any} [body] @param {SendOptions} [options]
   */
  send(name, body, options) {
    this.#write(undefined, SEND, name, body, options);
  }

  /**
   * Give each push of this name to `listener` instead of queueing it, the unread ones first.
   * @param {string} name @param {(body: any, packet: Packet) => unknown} listener
   * @returns {() => void} Undoes it.
   */
  on(name, listener) {
    const call = (/** @type {Packet} */ packet) => listener(packet.body, packet);
    return this.#inbox.listen(name, guarded(call, this.#settings.onError));
  }

  /** Discard the pushes of these names, now and from now on. @param {string[]} names */
  ignore(...names) {
    for (const name of names) this.#inbox.listen(name, () => {});
  }

  /**
   * Take the body of the oldest push of this name that satisfies `where`, even an earlier one.
   * @param {string} name @param {WaitOptions & {where?: (body: any) => unknown}} [options]
   * @returns {Promise<any>}
   */
  async waitFor(name, { where, signal, timeout = this.#settings.waitTimeout } = {}) {
    const wants = (/** @type {Packet} */ packet) => {
      if (packet.name !== name) return false;
      try {
        packet.body;
      } catch {
        return true; // Taken, so that it fails this call and no later one.
      }
      return !where || Boolean(where(packet.body));
    };
    const late = `no matching '${name}' arrived in time`;
    return (await this.#inbox.take(wants, { signal, timeout }, late)).body;
  }

  /**
   * Iterate over the pushes of these names, or all. It runs on through reconnects and ends after
   * `close`. If the connector closed for another reason, it throws after the last push.
   * @param {string[]} names @returns {AsyncGenerator<Packet, void>}
   */
  async *pushes(...names) {
    const wants = (/** @type {Packet} */ packet) => !names.length || names.includes(packet.name);
    try {
      for (;;) yield await this.#inbox.take(wants, {});
    } catch (error) {
      if (!(this.#closedHere && error instanceof Disconnected)) throw error;
    }
  }

  [Symbol.asyncIterator]() {
    return this.pushes();
  }

  /** Wait out a reconnect. Throws if the connector closes instead. @param {WaitOptions} [options] */
  async waitConnected(options = {}) {
    options.signal?.throwIfAborted();
    if (this.state === "closed") throw this.disconnect;
    if (this.state === "connected" && !this.#link?.ended) return;
    await new Wait(this.#awaitingConnection, {}, options, "not connected in time").promise;
  }

  /** Close for good. What was queued is still sent, and unread pushes can still be read. */
  close() {
    if (this.state === "closed") return;
    this.#closedHere = true;
    this.#finish(new Disconnected("ClientClose"));
  }

  /**
   * @param {Link | undefined} login The link that the caller was given to log in on.
   * @param {number} kind @param {string} name @param {any} [body]
   * @param {SendOptions} [options] @param {bigint} [sequence]
   */
  #write(login, kind, name, body = {}, { codec, metadata, compress } = {}, sequence) {
    const [link, { maxPayload, maxUnsent }] = [this.#link, this.#settings];
    if (!link || link.ended || link.socket.readyState !== WebSocket.OPEN) {
      const ended = this.state === "connected" ? link?.ended : this.disconnect;
      throw ended ?? new Disconnected("TransportError");
    }
    if (this.state !== "connected" && link !== login) throw link.tooEarly;
    if (link.socket.bufferedAmount > maxUnsent) {
      throw new ZLinkError("CapacityExceeded", `over ${maxUnsent} bytes wait to be sent`);
    }
    codec ??= body instanceof Uint8Array ? "raw" : this.#settings.codec;
    const payload = codecNamed(this.#settings, codec).encode(body, name);
    const frame = { kind, codec: CODEC_NAMES.indexOf(codec), name, payload, sequence, metadata };
    link.socket.send(encodeFrame({ ...frame, compressed: compress }, maxPayload));
    return link;
  }

  /** This connector as `onConnected` gets it: able to send on `link` at once. @param {Link} link */
  #loggingIn(link) {
    /** @type {Pick<Connector, "request" | "send">} */
    const early = {
      request: (...call) => this.#request(link, ...call),
      send: (...call) => this.#write(link, SEND, ...call),
    };
    return new Proxy(this, {
      get(client, key) {
        const member = Reflect.get(Object.hasOwn(early, key) ? early : client, key);
        return typeof member === "function" ? member.bind(client) : member;
      },
    });
  }

  async #attempt() {
    const link = (this.#link = new Link(this.#url, this.#settings, this.#inbox));
    try {
      await link.opened;
      const lost = link.finished.then((ended) => Promise.reject(ended));
      const logIn = async () => this.#settings.onConnected?.(this.#loggingIn(link));
      await Promise.race([logIn(), lost]);
    } catch (error) {
      link.end(new Disconnected("ClientClose"));
      if (error !== link.tooEarly) throw error;
      throw new ZLinkError("InvalidOperation", "onConnected must use the client that it is given");
    }
    this.#enter("connected");
    for (const wait of this.#awaitingConnection.values()) wait.resolve(undefined);
    const since = performance.now();
    link.finished.then((ended) => {
      if (this.state === "closed") return;
      // Delays start afresh only now, or a server that turns us away would be hammered.
      if (performance.now() - since >= STEADY_MS) this.#doublings = 0;
      this.disconnect = ended;
      this.#reconnect(0, ended);
      this.#settings.onDisconnected(ended);
    });
  }

  /** @param {number} failures @param {unknown} error */
  #reconnect(failures, error) {
    if (this.state === "closed") return;
    const { first, longest, attempts } = this.#settings.reconnect;
    if (error instanceof Disconnected && error.replaced) return this.#finish(error);
    if (failures >= attempts || !(error instanceof ZLinkError && PASSING.includes(error.code))) {
      const ended = /** @type {Disconnected} */ (this.disconnect);
      if (failures) this.#settings.onError((ended.cause = error));
      return this.#finish(ended);
    }
    // Cut by up to half at random, so that clients do not all come back at once.
    const delay = Math.min(first * 2 ** this.#doublings++, longest) * (1 - Math.random() / 2);
    this.#retry = after(delay, () => {
      this.#attempt().catch((failure) => this.#reconnect(failures + 1, failure));
    });
    this.#enter("reconnecting");
  }

  /** @param {Disconnected} ended */
  #finish(ended) {
    this.disconnect = ended;
    clearTimeout(this.#retry);
    this.#link?.end(ended);
    this.#inbox.end(ended);
    for (const wait of this.#awaitingConnection.values()) wait.reject(ended);
    this.#enter("closed");
    this.#onClosed(ended);
  }

  /** @param {State} state */
  #enter(state) {
    if (this.state === state || this.state === "closed") return;
    this.state = state;
    this.#settings.onState(state, this);
  }
}

/**
 * Connect to a `ws://` or `wss://` URL, or to a path on the page's own server.
 * The first connection is tried once; what fails it or `onConnected` is thrown here.
 * @param {string | URL} url @param {Options} [options]
 */
export function connect(url, options = {}) {
  return Connector.open(url, options);
}
