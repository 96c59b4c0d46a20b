"""Prompt text that is shared between hosts. Imports no torch, because offline scoring needs it."""

SHORT_ANSWER_TEMPLATE = "{question}\nAnswer the question using a single word or phrase."
YES_NO_TEMPLATE = "{question}\nAnswer yes or no."
