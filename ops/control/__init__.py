"""`foreach`, `while_loop` and `cond`: how they are captured, and how they are driven."""
