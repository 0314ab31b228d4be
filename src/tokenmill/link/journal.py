"""Everything that a new engine must be told, to go on where a lost one stopped."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenmill.core.calls import Action, InFolder, LoadWeights, Outcome, Restore, RunOnWorkers, Status
from tokenmill.core.images import ForgetImage, Image
from tokenmill.core.messages import Abort, Command, EditedLogits, ForgetLora, Lora, NewRequest, Update, Vocabulary


@dataclass(eq=False)
class Entry:
    """An open sequence."""

    spec: NewRequest
    output_ids: list[int] = field(default_factory=list)
    awaits_logits: bool = False
    unanswered: list[Command] = field(default_factory=list)  # sent since its last token
    num_strikes: int = 0  # how suspect it is, for the engines that were lost since then
    num_trial_tokens: int = 2  # the first comes from a prefill, and the fault may lie in decoding

    def resumed(self) -> NewRequest:
        """Return the request that goes on from where this sequence has got to."""
        return replace(self.spec, output_ids=self.output_ids, awaits_logits=self.awaits_logits)

    def trial_commands(self) -> list[Command]:
        """Return the commands that let it go on for a few tokens only."""
        max_tokens = min(len(self.output_ids) + self.num_trial_tokens, self.spec.max_tokens)
        return [replace(self.resumed(), max_tokens=max_tokens), *self.unanswered]


class Journal:
    def __init__(self) -> None:
        self.open: dict[int, Entry] = {}
        self.setup: dict[bytes | None, Command] = {}  # adapters and images by their hashes, the vocabulary by None
        self._origins: dict[str, InFolder | None] = {}  # of the tensors that are not the checkpoint's; None is memory
        self._folders: list[InFolder] = []  # that those name, oldest first
        self._patches: list[RunOnWorkers] = []

    def note_call(self, action: Action, outcome: Outcome) -> None:
        weights = action.weights if isinstance(action, LoadWeights) and not outcome.error else None
        folder = weights if isinstance(weights, InFolder) else None
        self._origins.update(dict.fromkeys(outcome.written, folder))
        if folder:
            self._folders = [*self._folders_in_use(), folder]
        if outcome.patches_model and isinstance(action, RunOnWorkers):
            self._patches.append(action)

    def restoration(self, status: Status) -> Restore | None:
        """Return what makes a new engine like the lost one, unless it is so from its start."""
        if status == Status() and not self._origins and not self._patches:
            return None
        from_memory = [name for name, folder in self._origins.items() if folder is None]
        # Nobody knows how far an open update had got.
        return Restore(status, self._folders_in_use(), None if status.update else from_memory, self._patches)

    def note_command(self, command: Command) -> None:
        match command:
            case NewRequest(embeds_of=None):
                self.open[command.id] = Entry(command)
            case NewRequest(embeds_of=int(leader)):
                embeds = self.open[leader].spec.embeds  # held here too, because the leader may end first
                self.open[command.id] = Entry(replace(command, embeds=embeds, embeds_of=None))
            case Abort(error=None):
                for sequence_id in command.ids:
                    self.open.pop(sequence_id, None)
            case Abort():  # the sequences stay open until the engine reports the error
                for entry in self._find(command.ids):
                    entry.unanswered.append(replace(command, ids=[entry.spec.id]))
            case EditedLogits():
                for entry in self._find([command.id]):
                    entry.awaits_logits = False
                    entry.unanswered.append(command)
            case Lora():
                self.setup[command.key] = command
            case ForgetLora():
                self.setup.pop(command.key, None)
            case Image():
                self.setup[command.digest] = command
            case ForgetImage():
                self.setup.pop(command.digest, None)
            case Vocabulary():
                self.setup[None] = command

    def note_update(self, update: Update) -> None:
        if update.finish_reason:
            self.open.pop(update.id, None)
        elif entry := self.open.get(update.id):
            entry.output_ids += update.token_ids
            entry.awaits_logits = update.logits is not None
            if update.token_ids:
                entry.num_strikes = 0
                if entry.unanswered:
                    entry.unanswered = [command for command in entry.unanswered if isinstance(command, Abort)]

    def replay(self) -> list[Command]:
        """Return the commands for every open sequence. Embeddings that several share travel once."""
        requests: list[Command] = []
        unanswered: list[Command] = []
        leaders: dict[int, int] = {}  # from the identity of some embeddings to the sequence that carries them
        for entry in self.open.values():
            request = entry.resumed()
            if request.embeds:
                leader = leaders.setdefault(id(request.embeds), request.id)
                if leader != request.id:
                    request = replace(request, embeds=None, embeds_of=leader)
            requests.append(request)
            unanswered += entry.unanswered
        return requests + unanswered  # in this order, no leader is aborted before the others have its embeddings

    def _folders_in_use(self) -> list[InFolder]:
        in_use = set(map(id, self._origins.values()))
        return [each for each in self._folders if id(each) in in_use]

    def _find(self, ids: Iterable[int]) -> list[Entry]:
        return [self.open[sequence_id] for sequence_id in ids if sequence_id in self.open]
