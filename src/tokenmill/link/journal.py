"""Everything that a new engine must be told, to go on where a lost one stopped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenmill.core.messages import Abort, Command, EditedLogits, ForgetLora, Lora, NewRequest, Update, Vocabulary


@dataclass(eq=False)
class Entry:
    """An open sequence."""

    spec: NewRequest
    output_ids: list[int] = field(default_factory=list)
    awaits_logits: bool = False
    unanswered: list[Command] = field(default_factory=list)  # sent since its last token
    num_strikes: int = 0  # for the engines that were lost since then
    num_trial_tokens: int = 2  # the first comes from a prefill, and the fault may lie in decoding

    def commands(self, is_trial: bool = False) -> list[Command]:
        max_tokens = self.spec.max_tokens
        if is_trial:
            max_tokens = min(len(self.output_ids) + self.num_trial_tokens, max_tokens)
        spec = replace(self.spec, max_tokens=max_tokens, output_ids=self.output_ids, awaits_logits=self.awaits_logits)
        return [spec, *self.unanswered]


class Journal:
    def __init__(self) -> None:
        self.open: dict[int, Entry] = {}
        self.standing: dict[bytes | None, Command] = {}  # adapters by key, and the vocabulary

    def note_command(self, command: Command) -> None:
        match command:
            case NewRequest(embeds_of=None):
                self.open[command.id] = Entry(command)
            case NewRequest(embeds_of=int(leader)):  # which may end first
                self.open[command.id] = Entry(replace(command, embeds=self.open[leader].spec.embeds, embeds_of=None))
            case Abort(error=None):
                for entry in self._find(command.ids):
                    del self.open[entry.spec.id]
            case Abort():
                for entry in self._find(command.ids):
                    entry.unanswered.append(replace(command, ids=[entry.spec.id]))
            case EditedLogits():
                for entry in self._find([command.id]):
                    entry.awaits_logits = False
                    entry.unanswered.append(command)
            case Lora():
                self.standing[command.key] = command
            case ForgetLora():
                self.standing.pop(command.key, None)
            case Vocabulary():
                self.standing[None] = command

    def note_update(self, update: Update) -> None:
        if update.finish_reason:
            self.open.pop(update.id, None)
        elif entry := self.open.get(update.id):
            entry.output_ids += update.token_ids
            entry.awaits_logits = update.logits is not None
            if update.token_ids:
                entry.num_strikes = 0
                if entry.unanswered:
                    entry.unanswered = [each for each in entry.unanswered if isinstance(each, Abort)]

    def replay(self) -> list[Command]:
        """Return the commands for every open sequence. Embeddings that several share travel once."""
        commands: list[Command] = []
        leaders: dict[int, int] = {}
        for entry in self.open.values():
            spec, *rest = entry.commands()
            assert isinstance(spec, NewRequest)
            if spec.embeds and (leader := leaders.setdefault(id(spec.embeds), spec.id)) != spec.id:
                spec = replace(spec, embeds=None, embeds_of=leader)
            commands += [spec, *rest]
        return sorted(commands, key=lambda each: not isinstance(each, NewRequest))  # no leader is aborted too soon

    def _find(self, ids: Iterable[int]) -> Iterator[Entry]:
        return filter(None, map(self.open.get, ids))
