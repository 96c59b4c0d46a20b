# `captions` with a loss against wrong objects, on long captions. docs/recipes.md says how the settings were chosen.
extends: captions
caption_unlikelihood: 0.9
caption_synonyms: true
caption_prompts: detailed
caption_tokens: 112
presence: 0.6
anchor: 2
