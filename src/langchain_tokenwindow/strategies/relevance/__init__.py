"""Brings back the old messages that the question needs.

`selection` runs a turn: it reads the `query`, gathers the `corpus`, and has `ranking` order the
messages and `packing` fill the allowance. Beneath those, `terms` turns text into terms, `postings`
and `bm25` search them, `index` adds each message's record, and `pieces` and `owner` keep the index
of a conversation and of an owner up to date. `search` and `hits` look words up in the same index.
"""
