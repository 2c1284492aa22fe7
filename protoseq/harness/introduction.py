"""What a run says before it begins."""

from typing import Any

from .devices import note_unused_card
from .ranges import flag
from .scoring import BySeeds


def introduce(header: dict[str, Any], scoring: BySeeds, args: Any, is_warm: bool) -> None:
    print("{algorithm}, preset {preset}, on {device}, seed {seed}".format(**header))
    preset = args.presets.get(args.preset, {})
    if overridden := [flag(name) for name in preset if name in header["args"]]:
        print(f"The preset replaces the defaults of {', '.join(overridden)}")
    print(scoring)

    copies = scoring.copies
    shape = copies.first.observation_space.shape or ()
    seen = f"a vector of shape {shape}{', flattened' * (len(shape) > 1)}, for the MLP"
    if len(shape) == 3:
        seen = f"an image of shape {shape}, channels first, for the CNN"
    if copies.problem.is_masked:
        seen += ", with the mask of legal actions"
    print(f"Input: {seen}")
    if is_warm and (bounds := (copies.problem.interface or {}).get("bounds")):
        print("Actions: from {} to {}, as in --weights-from".format(*bounds))

    if copies.why_alone:
        print(f"One copy is both trained and scored on, since {copies.why_alone}")
    elif not copies.habits.independent and copies.habits.repeat:
        print("Its copies affect each other, so episodes are scored one at a time")
    if not copies.habits.repeat:
        print("It does not repeat from the seed of its reset, so episodes are scored in turn")
    print(end="", flush=True)
    if args.cuda and header["device"] == "cpu":
        note_unused_card()
