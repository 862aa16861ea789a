"""From rows to tokens: templates, rendering, the token caches and the policy for overlong rows."""
