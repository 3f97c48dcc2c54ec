"""What is known of an owner, from all of their conversations.

`strategy` answers a turn. `sources` finds the user's messages and knows which have been read.
`reader` is the background job that has a model read them, with the wording in `prompt`. `ledger`
keeps the result.
"""
