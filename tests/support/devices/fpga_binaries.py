"""Writes small files in the vendors' formats. They describe kernels, but hold no design for a board.

`kernels` maps a name to its parameters as C declares them: {"scale": ["float* x", "unsigned int n"]}.
"""

import struct
import uuid

UUID = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
VECTOR_ADD = {"vector_add": ["float* a", "float* b", "float* out", "int n"]}
_BYTES = {"char": 1, "short": 2, "long": 8, "double": 8, "size_t": 8}


def xclbin(board="xilinx_u50_gen3x16_xdma_5_202210_1", kernels=VECTOR_ADD, image=b"image", xml=None):
    def arg(index, declaration):
        kind, _, name = declaration.rpartition(" ")
        qualifier = 4 if "stream" in kind else int("*" in kind)
        size = hex(8 if qualifier else _BYTES.get(kind.split()[-1], 4))
        return (
            f'<arg name="{name}" addressQualifier="{qualifier}" id="{index}" size="{size}" '
            f'hostSize="{size}" type="{kind}"/>'
        )

    xml = (
        xml
        or f"<project><platform><device><core>{_listed(kernels, arg)}</core></device></platform></project>"
    )
    table, body = b"", b""
    for kind, data in [(0, image), (2, xml.encode())]:
        table += struct.pack("<I20xQQ", kind, 456 + 2 * 40 + len(body), len(data))
        body += data
    length = 456 + len(table) + len(body)
    header = struct.pack("<8s296xQ40x63sx16s16xI4x", b"xclbin2", length, board.encode(), UUID.bytes, 2)
    return header + table + body


def aocx(board="pac_a10", kernels=VECTOR_ADD, image=b"image", bits=32):
    """Without an image, it is an .aocr."""

    def arg(index, declaration):
        kind, _, name = declaration.rpartition(" ")
        access = 2 * ("*" in kind)
        return f'<argument index="{index}" name="{name}" opencl_access_type="{access}" type_name="{kind}"/>'

    sections = {".acl.board": board.encode()} if board else {}
    sections[".acl.kernel_arg_info.xml"] = f"<board>{_listed(kernels, arg)}</board>".encode()
    if image:
        sections[".acl.fpga.bin"] = image
    names = "\0".join(["", ".shstrtab", *sections, ""]).encode()
    word, header_bytes = ("I", 52) if bits == 32 else ("Q", 64)
    row = struct.Struct(f"<II4{word}II2{word}")
    table, body = bytes(row.size), b""
    for name, data in {".shstrtab": names, **sections}.items():
        at, kind = names.index(name.encode() + b"\0"), 3 if data is names else 1
        table += row.pack(at, kind, 0, 0, header_bytes + len(body), len(data), 0, 0, 1, 0)
        body += data
    header = struct.pack(
        f"<4sBBB9xHHI3{word}I6H",
        *(b"\x7fELF", bits // 32, 1, 1, 0, 62, 1, 0, 0, header_bytes + len(body), 0),
        *(header_bytes, 0, 0, row.size, len(table) // row.size, 1),
    )
    return header + body + table


def bit(part="xck26-sfvc784-2LV-c", data=b"\xff" * 16 + b"\xaa\x99\x55\x66" + bytes(16)):
    texts = {"a": "top;UserID=0XFFFFFFFF", "b": part, "c": "2024/01/02", "d": "03:04:05"}
    fields = [
        struct.pack(">cH", t.encode(), len(text) + 1) + text.encode() + b"\0" for t, text in texts.items()
    ]
    return (
        bytes.fromhex("00090ff00ff00ff00ff0000001")
        + b"".join(fields)
        + struct.pack(">cI", b"e", len(data))
        + data
    )


def _listed(kernels, arg):
    return "".join(
        f'<kernel name="{name}">{"".join(arg(*pair) for pair in enumerate(parameters))}</kernel>'
        for name, parameters in kernels.items()
    )
