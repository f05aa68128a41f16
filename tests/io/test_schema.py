from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from nnlayers.io import schema

FOLDER = Path(schema.__file__).parent


def test_the_compiled_schema_is_that_of_the_proto_file(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    fresh = tmp_path / "nnabla.binpb"
    arguments = [f"-I{FOLDER}", f"--descriptor_set_out={fresh}", str(FOLDER / "nnabla.proto")]
    assert protoc.main(["protoc", *arguments]) == 0
    kept = FileDescriptorSet.FromString((FOLDER / fresh.name).read_bytes())
    assert kept == FileDescriptorSet.FromString(fresh.read_bytes())
