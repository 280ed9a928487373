-- Answers one batch of requests, which batching.py describes. Keys under the prefix:
--   r:<key>   a record: its version as 16 digits, then its value
--   index     every record's key, in byte order, so that a listing costs only its page
--   expiries  when to look whether a record with a ttl has gone, and take it out of the index
--   version   the last version given out
-- The script itself never fails, so an error reply means that it did not start.

local DONE, REFUSED, BROKE = 0, 1, 2
local call = redis.call
local prefix, reply_bytes = ARGV[1], tonumber(ARGV[2])
local records, index = prefix .. 'r:', prefix .. 'index'
local expiries, counter = prefix .. 'expiries', prefix .. 'version'
local size, wrote, dirty = 0, false, false
local now, version

local function digits(number)
  return string.format('%016.0f', number)
end

local function add_record(answer, stored)
  answer[#answer + 1] = stored and tonumber(string.sub(stored, 1, 16)) or 0
  answer[#answer + 1] = stored and string.sub(stored, 17) or ''
  size = size + #answer[#answer]
end

local handlers = {}

function handlers.read(first, last)
  local answer = {DONE}
  for at = first, last do
    add_record(answer, call('GET', records .. ARGV[at]))
  end
  return answer
end

function handlers.scan(first)
  local from, to, wanted = '[' .. ARGV[first], '(' .. ARGV[first + 1], tonumber(ARGV[first + 2])
  local answer, full = {DONE}, size + reply_bytes
  while true do
    local keys = call('ZRANGEBYLEX', index, from, to, 'LIMIT', 0, math.max(wanted, 32))
    if #keys == 0 then return answer end
    for _, key in ipairs(keys) do
      local stored = call('GET', records .. key)
      if stored then
        answer[#answer + 1] = key
        add_record(answer, stored)
        wanted = wanted - 1
        if wanted == 0 or size >= full then return answer end
      end
    end
    from = '(' .. keys[#keys]
  end
end

function handlers.commit(first, last)
  local expects = first + 2
  local puts = expects + 2 * ARGV[first]
  local deletes = puts + 3 * ARGV[first + 1]
  for at = expects, puts - 1, 2 do
    local found = tonumber(call('GETRANGE', records .. ARGV[at], 0, 15)) or 0
    if found ~= tonumber(ARGV[at + 1]) then return {DONE, 0} end
  end
  if not version then
    -- The clock keeps versions rising through a wipe, and the counter when it is set back.
    local time = call('TIME')
    now = time[1] * 1000 + math.floor(time[2] / 1000)
    version = math.max(tonumber(call('GET', counter)) or 0, time[1] * 1000000 + time[2])
  end
  version = version + 1
  -- A full or read-only Redis refuses a script's first write, or none. So the first write is one
  -- that changes no record, and the index, where an extra key does no harm, comes next.
  local stamp = digits(version)
  if puts < deletes then call('SET', counter, stamp) end
  for at = puts, deletes - 1, 3 do
    call('ZADD', index, 0, ARGV[at])
    if ARGV[at + 2] ~= '0' then call('ZADD', expiries, digits(now + ARGV[at + 2]), ARGV[at]) end
  end
  for at = puts, deletes - 1, 3 do
    if ARGV[at + 2] == '0' then
      call('SET', records .. ARGV[at], stamp .. ARGV[at + 1])
    else
      call('SET', records .. ARGV[at], stamp .. ARGV[at + 1], 'PX', ARGV[at + 2])
    end
    wrote = true
  end
  for at = deletes, last do
    call('DEL', records .. ARGV[at])
    wrote = true
    call('ZREM', index, ARGV[at])
    call('ZREM', expiries, ARGV[at])
  end
  dirty = dirty or wrote
  return {DONE, version}
end

function handlers.info()
  local memory, persistence = redis.pcall('INFO', 'memory'), redis.pcall('INFO', 'persistence')
  return {DONE, type(memory) == 'string' and memory .. persistence or ''}
end

local function purge()
  for _, key in ipairs(call('ZRANGEBYSCORE', expiries, '-inf', digits(now), 'LIMIT', 0, 1000)) do
    local left = call('PTTL', records .. key)
    if left == -2 then call('ZREM', index, key) end
    if left < 0 then call('ZREM', expiries, key) end
  end
end

-- Each request is its kind, the number of its arguments, and those.
local answers, at = {}, 3
while at <= #ARGV and size < reply_bytes do
  local last = at + 1 + ARGV[at + 1]
  wrote = false
  local ok, answer = pcall(handlers[ARGV[at]], at + 2, last)
  if not ok then
    answer = {wrote and BROKE or REFUSED, type(answer) == 'table' and answer.err or answer}
  end
  answers[#answers + 1] = answer
  at = last + 1
end
if dirty then pcall(purge) end
return answers
