"""Check that nothing grows which should not, with a tiny random model on a CPU. The status is 1 if something does.

python benchmarks/soak.py serve [--num-requests N]   memory, file descriptors and blocks of a server under mixed load
python benchmarks/soak.py serve --hybrid             the same with recurrent state, and with images in the chats
python benchmarks/soak.py heavy [--only TEXT]        memory, and a plain stream's pauses, under heavy requests
python benchmarks/soak.py scale                      CPU time of `generate`, for ten times the requests or tokens
"""

import argparse
import tempfile
from pathlib import Path

from soaking import heavy, mixed, scale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["serve", "heavy", "scale"])
    parser.add_argument("--num-requests", type=int, default=100_000, help="a short run may end before caches fill")
    parser.add_argument("--hybrid", action="store_true", help="serve a Qwen3.5 with its tower, and not a Llama")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="send only the heavy requests whose names match this pattern")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.mode == "serve":
            faults = mixed.soak(folder, args.num_requests, args.seed, args.hybrid)
        elif args.mode == "heavy":
            faults = heavy.soak(folder, args.only)
        else:
            faults = scale.scale(folder)
    if faults:
        raise SystemExit("\n".join([*faults[:10], f"Failed, with {len(faults)} faults."]))
    print("Passed.")


if __name__ == "__main__":
    main()
