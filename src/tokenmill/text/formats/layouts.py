"""The terms in which a format of tool calls is described. Both its parser and its grammar follow from them."""

import enum
from dataclasses import dataclass

WORD = r"[\w.:/-]"
LABEL = r"[^<>\n]"  # a character of a name or a key, inside a tag
QUOTED_LABEL = r'[^<>\n"]'
PYTHON_KEYWORD = r"[\w.-]+"
GEMMA_KEY_CHARACTER = r"[^:,{}\[\]<]"  # of a bare key
MAX_ELEMENT_DEPTH = 64  # deeper tags are text, or a model that repeats itself would overflow the stack


class Slot(enum.Enum):
    NAME = enum.auto()
    JSON_CALL = enum.auto()  # an object with the name and the arguments
    JSON_ARGUMENTS = enum.auto()
    PYTHON_ARGUMENTS = enum.auto()  # keywords and literals, without the parentheses


@dataclass(frozen=True)
class GemmaArguments:
    """An object with bare keys, and unescaped strings between two markers."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is bare text in tags of its own, and gets its type from the tool's schema."""

    key_start: str
    key_end: str
    value_end: str
    value_start: str = ""
    json_start: str = ""  # if given, it stands for `value_start` before any value but a string
    padding: str = ""  # a newline at each end of a value, which is no part of it
    type_tags: tuple[str, str] | None = None  # between them, the model may name a value's type after its key

    @property
    def key_character(self) -> str:
        return QUOTED_LABEL if self.key_end.startswith('"') else LABEL


@dataclass(frozen=True)
class ElementArguments:
    """Each argument is an element that is named by its key. It holds bare text, or the elements of a list or object."""

    namespace: str  # it stands before each tag, and so tells a tag from text
    item: str = "item"  # the key of each element in a list

    @property
    def start_tag(self) -> str:
        return f"{self.namespace}<"

    @property
    def end_tag(self) -> str:
        return f"{self.namespace}</"

    def closing(self, key: str) -> str:
        return f"{self.end_tag}{key}>"


@dataclass(frozen=True)
class Lenient:
    """Text that models also write in other ways, or leave out. A grammar allows only the usual way."""

    usual: str
    others: tuple[str, ...] = ("",)


@dataclass(frozen=True)
class CallId:
    """A marker and the model's own id for a call, which the server replaces. A grammar asks only for a usual one."""

    marker: str
    is_usual: bool = True


Arguments = Slot | GemmaArguments | TaggedArguments | ElementArguments
# A string stands for itself. One of whitespace stands for a little of it, or none.
Fixed = str | Lenient
Piece = Fixed | CallId | Arguments


@dataclass(frozen=True)
class Layout:
    """How the calls after a start marker are written."""

    call: tuple[Piece, ...]
    opening: tuple[Fixed, ...] = ()
    between: tuple[str, ...] | None = None  # without it, each call has a start marker of its own
    closing: tuple[Fixed, ...] = ()
    arguments_key: str = "arguments"
    name_character: str = WORD
    may_be_json: bool = False  # a JSON call may stand for all from the name to the arguments
    needs_known_name: bool = False  # where no marker tells a call from an answer that looks like one

    @property
    def arguments(self) -> Arguments:
        [found] = [piece for piece in self.call if isinstance(piece, Arguments) and piece is not Slot.NAME]
        return found

    @property
    def before_name(self) -> tuple[Piece, ...]:
        return self.call[: self.call.index(Slot.NAME)]

    @property
    def after_arguments(self) -> tuple[Piece, ...]:
        return self.call[self.call.index(self.arguments) + 1 :]

    @property
    def ends(self) -> tuple[str, ...]:
        """The texts that follow the last call's arguments, in order."""
        pieces = self.after_arguments + self.closing
        return tuple(piece.strip() for piece in pieces if isinstance(piece, str) and piece.strip())
