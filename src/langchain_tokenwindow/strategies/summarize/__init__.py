"""A rolling summary of the evicted past.

`strategy` answers a turn, and starts a background job where a summary is missing. `writer` does
that job, from `batches` and `prompts`. `summaries` and `state` find and save the results.
"""
