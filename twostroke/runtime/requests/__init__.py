"""What callers want from the loop. Each kind of request turns logits into progress."""
