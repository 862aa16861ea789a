"""The recipe's `speech` section."""

from sealrun.settings import Section


class SpeechSettings(Section):
    pass
