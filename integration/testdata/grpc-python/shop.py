"""The shop's messages, made from the descriptors in the file that $DESCRIPTORS names."""

import os
from pathlib import Path

from google.protobuf import descriptor_pb2, message_factory

files = descriptor_pb2.FileDescriptorSet.FromString(Path(os.environ["DESCRIPTORS"]).read_bytes()).file
messages = message_factory.GetMessages(files)
ChargeRequest = messages["shop.v1.ChargeRequest"]
ChargeResponse = messages["shop.v1.ChargeResponse"]
