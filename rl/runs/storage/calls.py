"""An episode's calls as they are stored: each in full, or compactly, with only what it adds to earlier ones."""

from array import array
from collections.abc import Iterator
from typing import Any

from rl.core.kept_sets import KeptSets
from rl.core.prefixes import Entry
from rl.core.transcript import LIST_FIELDS, NO_ROUTES, CallView, Sample, Transcript
from rl.core.types import REPLY_FIELDS, Call

Row = dict[str, Any]


def full_calls(calls: list[Call]) -> Iterator[Row]:
    """One at a time, since together they grow with the square of their number."""
    for call in calls:
        view = call.view
        lists = {name: getattr(view, name)() for name in LIST_FIELDS}
        yield {name: getattr(call, name) for name in REPLY_FIELDS} | lists | {"train": call.train}


def compact_calls(calls: list[Call], for_learner: bool = False) -> list[Row]:
    """Their ids and log-probabilities are arrays. docs/runs.md describes the keys.

    `for_learner` adds what only training needs, and is large: routes and kept sets.
    """
    views = _in_one_transcript(calls)
    position_of = {view.number: position for position, view in enumerate(views)}
    rows: list[Row] = []
    offers: dict[int, Any] = {}  # Each distinct list of tools, by the first call that had it.
    for call, view in zip(calls, views, strict=True):
        row = {name: getattr(call, name) for name in REPLY_FIELDS}
        row["shared"] = {}
        if call.tools:
            first = next((position for position, tools in offers.items() if tools == call.tools), len(rows))
            offers[first] = call.tools
            if first < len(rows):
                row["shared"]["tools"] = first
                del row["tools"]

        transcript = view.transcript
        stores = {"messages": transcript.messages, "context_ids": transcript.ids}
        if for_learner and view.route_parts():
            stores["routes"] = transcript.routes
        for name, store in stores.items():
            parent, shared, row[f"new_{name}"] = store[view.number]
            if shared:
                row["shared"][name] = [position_of[parent], shared]
        new_ids = row["new_context_ids"]
        reply_start = len(new_ids) - view.sample.tokens
        row |= {"new_context_ids": new_ids[:reply_start], "sampled_ids": new_ids[reply_start:]}
        if for_learner and view.sample.kept:
            row |= {"kept_sizes": view.sample.kept.sizes, "kept_ids": view.sample.kept.ids}
        rows.append(row | {"logprobs": view.sample.logprobs, "versions": view.versions(), "train": call.train})
    return rows


def _in_one_transcript(calls: list[Call]) -> list[CallView]:
    """The policy's own, unless the calls were made from lists, or continue one that is missing."""
    views, earlier = [call.view for call in calls], {-1}
    for view in views:
        own = view.transcript
        if (
            own is not views[0].transcript
            or not {own.ids[view.number].parent, own.messages[view.number].parent} <= earlier
        ):
            break
        earlier.add(view.number)
    else:
        return views
    transcript = Transcript()
    return [
        transcript.add_lists(**{name: getattr(view, name)() for name in LIST_FIELDS}, kept=view.sample.kept)
        for view in views
    ]


def expand_calls(rows: list[Row], with_context_ids: bool = True) -> list[Row]:
    """From either form as JSON has it, what `full_calls` gives. A reader that needs no contexts gets None for them."""
    calls: list[Row] = []
    for row in rows:
        if "shared" not in row:
            calls.append(row)
            continue
        shared, whole = row["shared"], row | {"context_ids": None}
        if "tools" in shared:
            whole["tools"] = calls[shared["tools"]]["tools"]
        for name in ("messages", "context_ids") if with_context_ids else ("messages",):
            whole[name] = row[f"new_{name}"]
            if name in shared:
                parent, count = calls[shared[name][0]], shared[name][1]
                earlier = parent["messages"] if name == "messages" else parent["context_ids"] + parent["sampled_ids"]
                whole[name] = earlier[:count] + whole[name]
        calls.append({name: whole[name] for name in (*REPLY_FIELDS, *LIST_FIELDS, "train")})
    return calls


def calls_from_compact(rows: list[Row]) -> list[Call]:
    """The inverse of `compact_calls`."""

    def entry(row: Row, name: str, tail: Any) -> Entry:
        parent, shared = row["shared"].get(name, (-1, 0))
        return Entry(parent, shared, tail)

    transcript, calls = Transcript(), list[Call]()
    for row in rows:
        ids = array("i", [*row["new_context_ids"], *row["sampled_ids"]])
        kept = KeptSets.of_lists(row["kept_sizes"], row["kept_ids"]) if "kept_ids" in row else None
        view = transcript.add(
            entry(row, "messages", row["new_messages"]),
            entry(row, "context_ids", ids),
            Sample.of(len(row["sampled_ids"]), list(row["logprobs"]), row["versions"], kept),
            entry(row, "routes", row["new_routes"]) if "new_routes" in row else NO_ROUTES,
        )
        reply = {name: row.get(name) for name in REPLY_FIELDS}
        if "tools" in row["shared"]:
            reply["tools"] = list(calls[row["shared"]["tools"]].tools or ())
        calls.append(Call.of_view(view, train=row["train"], **reply))
    return calls
