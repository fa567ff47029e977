"""Writes, from TensorRT's headers, a class for each of its interfaces whose every method ends the process by name."""

import re
import sys
from pathlib import Path

INTERFACES = {
    "NvInferImpl.h": ("apiv::", ["VRuntime", "VCudaEngine", "VExecutionContext"]),
    "NvInferRuntimeCommon.h": ("", ["IPluginRegistry"]),
}


def main(headers, out):
    lines = ["#pragma GCC system_header", "namespace nvinfer1 {"]
    for header, (namespace, names) in INTERFACES.items():
        source = re.sub(r"//.*", "", Path(headers, header).read_text())
        for name in names:
            body = re.search(rf"class {name}\b[^;{{]*\{{(.*?)\n\}};", source, re.DOTALL)[1]
            lines.append(f"struct Unused{name} : {namespace}{name} {{")
            for method in re.findall(r"virtual ([^;~]*?)= 0;", body):
                lines.append(f'{method} override {{ stand_in::broken(std::string("it has no ") + __func__); }}')
            lines.append("};")
    Path(out).write_text("\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
