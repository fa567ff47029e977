"""A chat's reply as reasoning, an answer and tool calls, in the format that its template shows."""
