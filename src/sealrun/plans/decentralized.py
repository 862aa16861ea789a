"""The recipe's `decentralized` section."""

from sealrun.settings import Count, Section


class DecentralizedSettings(Section):
    num_models: Count
