"""What runs in the worker process of structured outputs. It imports nothing else of ours."""

CUT_SHORT = (
    "A stop string or token ended the answer before it satisfied its JSON schema. "
    "Leave out stop and stop_token_ids: the answer ends by itself."
)
