"""Which command does a chore, such as copying files, in a workspace."""

from pathlib import Path

from rl.sandbox.process import Launch
from rl.sandbox.supervised import ImageLaunch

_SOURCE = Path(__file__).with_name("chores_inside.py").read_text()
# The same chores, for a plugin's sandbox and for a workspace without an image.
_SCRIPTS = {
    "write": '{ [ -d "$1" ] || mkdir -p "$1"; } && exec tar -x -m -p --no-same-owner -C "$1"',
    "read": 'exec tar -c --hard-dereference -C "$1" .',
    "head": '[ -f "$1" ] && [ "$(readlink -f "$1")" = "$1" ] || exit 3; exec head -c "$2" "$1"',
    "clear": """
        set -ef; IFS=/; path=
        for part in ${1#/}; do
            path=$path/$part
            if [ -L "$path" ] || [ ! -d "$path" ]; then rm -f "$path"; fi
        done
        rm -rf "$path"; mkdir -p "$path"
        """,
    "digests": 'for path; do [ ! -f "$path" ] || sha256sum "$path" || exit; done',
    # A signal to all is safe only among a container's own processes. The kernel numbers the machine's namespace so.
    "stop": """
        case $(readlink /proc/self/ns/pid) in "" | *4026531836*)
            echo "the sandbox shares its processes with the machine" >&2; exit 1
        esac
        kill -9 -1; true
        """,
}


def chore_command(launch: Launch, chore: list[str]) -> tuple[Launch, list[str]]:
    """`chore` is the name of one, and its arguments. Gives what starts it, and the command to give that."""
    name, *arguments = chore
    if not isinstance(launch, ImageLaunch):
        return launch, ["sh", "-c", _SCRIPTS[name], name, *arguments]
    if name == "stop":
        return launch.python("", alone=True, folder="/"), chore
    # A command may have put a file in the place of the working folder, which only a relative path needs.
    is_relative = any(not path.startswith("/") for path in arguments[:1])
    return launch.python(_SOURCE, folder=None if is_relative else "/"), chore
