"""A process reward that checks each arithmetic claim."""

import rl

from .steps_claims import claims, numbers


@rl.grader
def arithmetic_steps(episode: rl.Episode) -> rl.Score:
    """1 if the policy calculates with the task's numbers and makes no mistake, with a span for each claim.

    The value is not the share of right claims, which padding would raise.
    """
    spans, right, wrong = [], {}, set()
    for index, call in enumerate(episode.calls):
        for claim in claims(call.text) if call.train else ():
            if not claim.right:
                wrong.add(claim.key)
            elif claim.trivial or claim.key in right:
                continue  # A span would pay for padding.
            else:
                right[claim.key] = claim
            spans.append(rl.Span(float(claim.right), claim.start, claim.end, index))
    seen = [*episode.task.messages, *episode.messages]
    given = numbers("\n".join(str(message.get("content")) for message in seen if message["role"] != "assistant"))
    worked = any(not given or claim.operands & given for claim in right.values())
    return rl.Score(float(worked and not wrong), parts={"right": len(right), "wrong": len(wrong)}, spans=spans)
