"""What makes two calls the same, for `Executor(cache=True)`. A stale hit is a wrong answer, so a doubt is a miss."""
