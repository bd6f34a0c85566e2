"""The file of one case, and the ways in which bytes, lines and arrays get damaged."""

import re

import numpy as np

HUGE = [2**31 - 1, 2**31, 2**32 + 1, 10**10, 10**12, 2**62, 2**63 - 1, 2**63, 2**64, 10**30]
_WORDS = ["", "-1", "0", "1.5", "1,5", "1e", "1e999", f"1e{10**20}", "nan", "NA", "x", "1_0", "0x10", "--1", "\0", "é"]
_WORDS += ["9" * 5000, "%", "#", ":", "1 1"]
_BANNER_WORDS = "array coordinate real integer unsigned-integer complex pattern general symmetric skew-symmetric"
_TYPES = ["bool", "int8", "uint8", "int32", ">i4", "uint64", "float16", "float32", "float64", "complex64", "S3"]


class Case:
    """Either its content is damaged before it is written, or its bytes afterwards, or for a few, neither."""

    def __init__(self, number, folder):
        self.rng, self.folder = np.random.default_rng([2, number]), folder
        self.stage = self.pick(["none"] + ["content"] * 12 + ["bytes"] * 7)
        self.damage = []  # in words
        self.path = self.key = None
        self.original = None  # the `Matrix` before the damage
        self.reference = None  # a function that reads the file as it is now
        self.is_streamed = self.strains_hdf5 = self.needs_warning = False

    def __str__(self):
        how = f"{', streamed' * self.is_streamed}{f', key {self.key}' * bool(self.key)}"
        return f"{self.path.name}{how}: {'; '.join(self.damage) or 'whole'}"

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, share):
        return self.rng.random() < share

    def turns(self):
        """One for each damage to the content."""
        return range(self.pick([1, 1, 1, 2]) * (self.stage == "content"))

    def dense(self, dtype, square=False):
        """Now and then it is longer than the buffers of the readers."""
        rows, columns = (self.pick([0, 1, 2, 3, 4, 4, 5, 6, 6, 7, 9, 40]) for _ in range(2))
        shape = rows, rows if square else columns
        values = self.rng.integers(1, 100, shape) * (self.rng.random(shape) < self.pick([0.15, 0.5, 0.9]))
        return (values * {"f": -0.25, "c": 0.5 - 2j}.get(np.dtype(dtype).kind, 1)).astype(dtype)

    def wrong_number(self, right):
        return self.pick([self.pick(HUGE), self.pick([right - 1, right + 1, 2 * right, 0, -1, -right, 1000])])

    def damaged_bytes(self, content, what):
        how = self.pick(["cut", "cut", "changed", "changed", "flipped", "flipped", "zeroed", "lost", "repeated"])
        at, length = int(self.rng.integers(len(content) or 1)), self.pick([1, 2, 8, 64, 512])
        start, piece, rest = content[:at], content[at : at + length], content[at + length :]
        self.damage.append(f"{what} {how} at byte {at}")
        return start + {
            "cut": b"",
            "changed": self.rng.bytes(1) + content[at + 1 :],
            "flipped": bytes(it ^ 1 << self.rng.integers(8) for it in piece[:1]) + content[at + 1 :],
            "zeroed": bytes(len(piece)) + rest,
            "lost": rest,
            "repeated": 2 * piece + rest,
        }[how]  # fmt: skip

    def damage_file(self, path):
        if self.stage == "bytes":
            path.write_bytes(self.damaged_bytes(path.read_bytes(), str(path.relative_to(self.folder))))

    def damaged_text(self, text):
        """The first lines are hit most, as they hold the sizes."""
        lines = text.splitlines(keepends=True) or [""]
        at, other = (int(self.rng.integers(min(len(lines), most))) for most in (self.pick([3, 10**6]), 10**6))
        how = self.pick(["lost", "repeated", "swapped", "joined", "doubled", "number", "number", "number", "word"])
        words = list(re.finditer(r"\d+" if how == "number" else r"[^\s:]+", lines[at]))
        if how in ("number", "word") and words:
            old = self.pick(words)
            choices = _BANNER_WORDS.split() if lines[at].startswith("%%") else _WORDS
            new = str(self.wrong_number(int(old[0][:30]))) if how == "number" else self.pick(choices)
            lines[at], how = lines[at][: old.start()] + new + lines[at][old.end() :], f"has {new[:30]!r} for {old[0]}"
        elif how == "swapped":
            lines[at], lines[other] = lines[other], lines[at]
        else:
            lines[at] = {"repeated": 2 * lines[at], "joined": lines[at][:-1], "doubled": lines[at] + text}.get(how, "")
        self.damage.append(f"line {at + 1} {how}")
        return "".join(lines)

    def damaged_array(self, array, what):
        array = np.array(array)
        is_number, flat = array.dtype.kind in "iuf" and array.size, array.ravel()
        how = self.pick(["element"] * 5 + ["shuffled", "shifted", "retyped", "retyped", "resized", "reshaped"])
        if how == "element" and is_number:
            at = self.pick([0, flat.size - 1, self.rng.integers(flat.size)])
            new = self.pick([0.5, np.nan, np.inf]) if self.chance(0.1) else self.wrong_number(flat.size)
            new = flat[at].item() + self.pick([-1, 1]) if self.chance(0.3) else new
            flat = flat.astype(np.result_type(flat, np.array(float(new) if abs(new) >= 2**64 else new)))
            flat[at], how = new, f"has {new} at {at}"
            array = flat.reshape(array.shape)
        elif how == "shuffled":
            array = self.rng.permutation(flat).reshape(array.shape)
        elif how == "shifted" and is_number:
            array = array + 1
        elif how == "retyped":
            array = (array if is_number else np.ones(array.shape)).astype(self.pick(_TYPES))
            how = f"is {array.dtype}"
        else:
            rows = np.atleast_1d(array)
            sizes = [rows[:-1], rows[1:], rows[:0], np.concatenate([rows, rows[-1:]]), rows[..., :0], rows[..., 1:]]
            shapes = [array[None], array[..., None], array.T, flat, np.resize(flat, ())]
            array = np.array(self.pick(sizes if how == "resized" else shapes))
            how = f"has the shape {array.shape}"
        self.damage.append(f"{what} {how}")
        return array

    def damage_members(self, members):
        """Of a dictionary of arrays."""
        key = self.pick(list(members))
        if self.chance(0.1):
            self.damage.append(f"{key} lost")
            del members[key]
        else:
            with np.errstate(all="ignore"):
                members[key] = self.damaged_array(members[key], key)
