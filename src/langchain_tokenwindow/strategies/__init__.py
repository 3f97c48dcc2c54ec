"""What stands in for the evicted past."""
