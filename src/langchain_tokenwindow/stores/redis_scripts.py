"""The Lua scripts of the Redis backend. docs/storage-format.md describes the keys and fields.

A script's `KEYS` come in pairs, one pair for each conversation: its hash, and the key that held
it in format 1. `ARGV[1]` is the prefix of the owners' indexes. It is empty on a cluster, where a
script cannot reach an index, and the client keeps it instead.
"""

# A conversation that has not been written since format 1 is read where it lies.
_READING = """
local function hash_of(i)
    if redis.call('EXISTS', KEYS[i]) == 0 and redis.call('TYPE', KEYS[i + 1]).ok == 'hash' then
        return KEYS[i + 1]
    end
    return KEYS[i]
end
local function header(key)
    return redis.call('HMGET', key,
        'session_id', 'epoch', 'length', 'updated', 'owner', 'title', 'last_token', 'private')
end
local key = hash_of(1)
local state = header(key)
local epoch, length, updated = state[2], tonumber(state[3]) or 0, tonumber(state[4])
local function token_before(position)
    local value = position > 0 and redis.call('HGET', key, position - 1)
    return value and (string.match(value, '^%x+') or epoch) or ''
end
local function is_as_expected(at)
    local count = tonumber(ARGV[at + 1])
    return (epoch or '') == ARGV[at] and count <= length and token_before(count) == ARGV[at + 2]
end
"""

# Each position has a field that names the notes which cover up to it, so that a rewind finds them
# without looking at the others. A name there may be out of date, so `covers:` has the last word.
_NOTES = """
local function index_notes(hash, covers, names)
    if covers > 0 and #names > 0 then
        local old = redis.call('HGET', hash, 'covering:' .. covers) or ''
        redis.call('HSET', hash, 'covering:' .. covers, old .. ' ' .. table.concat(names, ' '))
    end
end
local function delete_note(name)
    redis.call('HDEL', key, 'note:' .. name, 'rank:' .. name, 'covers:' .. name)
end
local function delete_notes_after(start)
    for covers = start + 1, length do
        local names = redis.call('HGET', key, 'covering:' .. covers) or ''
        for name in string.gmatch(names, '%S+') do
            if tonumber(redis.call('HGET', key, 'covers:' .. name) or 0) > start then
                delete_note(name)
            end
        end
        redis.call('HDEL', key, 'covering:' .. covers)
    end
end
local function notes_by_covers()
    local found = {}
    for _, field in ipairs(redis.call('HKEYS', key)) do
        local name = string.match(field, '^rank:(.*)')
        if name then
            local covers = tonumber(redis.call('HGET', key, 'covers:' .. name))
                or name == 'summary' and tonumber(redis.call('HGET', key, field)) or length
            found[covers] = found[covers] or {}
            table.insert(found[covers], name)
        end
    end
    return found
end
"""

# A format 1 worker that is still running checks the version only when it connects. The string
# that takes the old hash's place makes each of its commands on this conversation fail.
_WRITING = f"""{_READING}{_NOTES}
local function upgrade()
    if key == KEYS[1] then return end
    local notes = notes_by_covers()
    redis.call('SET', KEYS[1], '')  -- A full server refuses a script only at its first write.
    redis.call('RENAME', key, KEYS[1])
    redis.call('SET', KEYS[2], '2')
    key = KEYS[1]
    for covers, names in pairs(notes) do
        for _, name in ipairs(names) do redis.call('HSET', key, 'covers:' .. name, covers) end
        index_notes(key, covers, names)
    end
end
local function create(i, slot, session_id, token, now)
    redis.call('HSET', KEYS[i],
        'slot', slot, 'session_id', session_id, 'epoch', token, 'length', 0, 'updated', now)
    redis.call('SET', KEYS[i + 1], '2')
end
local function remove(start, stop, token)
    delete_notes_after(start)
    for seq = start, length - 1 do
        local moved = redis.call('HGET', key, seq + (stop - start))
        if moved then
            local time_and_body = string.match(moved, '^%x+ (.*)') or ' ' .. moved
            redis.call('HSET', key, seq, token .. ' ' .. time_and_body)
        else
            redis.call('HDEL', key, seq)
        end
    end
    length = length - (stop - start)
end
local function index_owner(hash, command)
    local found = redis.call('HMGET', hash, 'owner_label', 'slot', 'length', 'updated')
    if ARGV[1] == '' or not found[1] then return end
    if command == 'ZREM' then return redis.call('ZREM', ARGV[1] .. found[1], found[2]) end
    redis.call('ZADD', ARGV[1] .. found[1], found[3] == '0' and 0 or '-' .. found[4], found[2])
end
"""

READ = f"""{_READING}
local function position(given)
    if given < 0 then return math.max(given + length, 0) end
    return math.min(given, length)
end
local start = position(tonumber(ARGV[2]))
local reply = {{cjson.encode(state), token_before(start)}}
for seq = start, position(tonumber(ARGV[3])) - 1 do
    reply[#reply + 1] = redis.call('HGET', key, seq) or nil
end
return reply"""
"""Takes a start and a stop."""

# A client that loses the reply sends the command again. The receipt makes that harmless.
WRITE = f"""{_WRITING}
local token, time = ARGV[4], ARGV[5]
local owner, empty, start, stop = ARGV[9], ARGV[10] == '1', tonumber(ARGV[11]), tonumber(ARGV[12])
local first_message = 14 + tonumber(ARGV[13])
if redis.call('HEXISTS', key, 'receipt:' .. token) == 1 then return epoch end
if ARGV[6] ~= '*' and not is_as_expected(6) or empty and length > 0 then return '' end
if owner ~= '*' and owner ~= (redis.call('HGET', key, 'owner_label') or '') then return '' end
if epoch then upgrade() else create(1, ARGV[2], ARGV[3], token, time) end
redis.call('HSET', key, 'receipt:' .. token, '', 'slot', ARGV[2])
index_owner(key, 'ZREM')
for i = 14, first_message - 1, 2 do redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
if (start or ARGV[first_message]) and (length == 0 or tonumber(time) > updated) then
    redis.call('HSET', key, 'updated', time)
end
if start then remove(math.min(start, length), math.min(stop, length), token) end
for i = first_message, #ARGV do
    redis.call('HSET', key, length, ARGV[i])
    length = length + 1
end
redis.call('HSET', key, 'length', length, 'last_token', token_before(length))
index_owner(key)
return epoch or token"""
"""Takes a write (4 values); a condition (3), its owner's label and whether it must be empty; the
start and stop to remove; a count of values, and that many fields and settings; and the messages.
`*` as the epoch or the owner allows any."""

_COPYING = f"""{_WRITING}
local function export(at)
    if not is_as_expected(at) then return false end
    local count = tonumber(ARGV[at + 3])
    local fields = {{'length', tostring(count), 'last_token', token_before(count)}}
    local function add(field, value)
        if value then
            fields[#fields + 1] = tostring(field)
            fields[#fields + 1] = tostring(value)
        end
    end
    local function keep(field) add(field, redis.call('HGET', key, field)) end
    keep('owner') keep('owner_label') keep('title') keep('private')
    for seq = 0, count - 1 do
        local value = redis.call('HGET', key, seq)
        add(seq, value and string.sub(value, 1, 1) == '{{' and epoch .. '  ' .. value or value)
    end
    for covers, names in pairs(notes_by_covers()) do
        if covers <= count then
            add('covering:' .. covers, covers > 0 and table.concat(names, ' '))
            for _, name in ipairs(names) do
                keep('note:' .. name) keep('rank:' .. name) add('covers:' .. name, covers)
            end
        end
    end
    return fields
end
local function import(i, fields, first)
    local existing = redis.call('HGET', hash_of(i), 'epoch')
    if existing or not fields then return existing == ARGV[4] end
    create(i, ARGV[2], ARGV[3], ARGV[4], ARGV[5])
    for at = first, #fields, 2 do redis.call('HSET', KEYS[i], fields[at], fields[at + 1]) end
    index_owner(KEYS[i])
    return true
end
"""

COPY = f"{_COPYING}return import(3, export(6), 1)"
"""Takes two conversations, then a write (4 values), a condition (3) and a length."""

EXPORT = f"{_COPYING}return export(2)"
"""The first half of `COPY`, for a cluster. Takes a condition (3 values) and a length."""

IMPORT = f"{_COPYING}return import(1, ARGV, 6)"
"""The second half. Takes a write (4 values) and what `EXPORT` returned."""

REMOVE = f"""{_WRITING}
if not epoch or updated >= tonumber(ARGV[2]) then return false end
if ARGV[3] ~= '' and state[5] ~= ARGV[3] then return false end
index_owner(key, 'ZREM')
redis.call('UNLINK', KEYS[1], KEYS[2])
return cjson.encode(state)"""
"""Takes a time and an owner, or nothing for any owner."""

# As one JSON text, which a client parses far faster than as many replies.
HEADERS = f"""{_READING}
local found = {{}}
for i = 1, #KEYS, 2 do found[#found + 1] = header(hash_of(i)) end
return cjson.encode(found)"""
"""Takes one or more conversations."""

GET = f"""{_READING}
local values = {{}}
for i = 3, #ARGV do values[i - 2] = epoch == ARGV[2] and redis.call('HGET', key, ARGV[i]) end
return values"""
"""Takes an epoch and fields."""

PUT_NOTES = f"""{_WRITING}
if not is_as_expected(2) then return end
upgrade()
local covers, names = math.min(tonumber(ARGV[6]), length), {{}}
for i = 7, #ARGV, 2 do
    local name = ARGV[i]
    local old = redis.call('HMGET', key, 'rank:' .. name, 'covers:' .. name)
    if not old[1] or tonumber(old[1]) < tonumber(ARGV[5]) then
        redis.call('HSET', key,
            'rank:' .. name, ARGV[5], 'covers:' .. name, covers, 'note:' .. name, ARGV[i + 1])
        if tonumber(old[2]) ~= covers then names[#names + 1] = name end
    end
end
index_notes(key, covers, names)"""
"""Takes a condition (3 values), a rank, how many messages are covered, and labels with values."""

DELETE_NOTES = f"""{_WRITING}
if epoch ~= ARGV[2] then return end
for i = 3, #ARGV do delete_note(ARGV[i]) end"""
"""Takes an epoch and labels."""
