package schema

import (
	"context"
	"fmt"
	"os"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// File is a schema that was read once, from a FileDescriptorSet.
type File struct{ all *protoregistry.Files }

// ReadFile reads a FileDescriptorSet as protoc or buf writes it.
func ReadFile(name string) (*File, error) {
	data, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	set := new(descriptorpb.FileDescriptorSet)
	switch {
	case len(data) == 0:
		return nil, fmt.Errorf("%s is empty", name)
	case proto.Unmarshal(data, set) != nil || len(set.GetFile()) == 0:
		return nil, fmt.Errorf("%s is not a whole FileDescriptorSet in binary form (.proto source, JSON and gzip are not read): "+
			"write one with `protoc --include_imports --descriptor_set_out=FILE` or `buf build -o FILE.binpb`", name)
	}
	if missing := missingImports(set); len(missing) > 0 {
		return nil, fmt.Errorf("%s lacks the import %s: give protoc --include_imports, or leave out buf's --exclude-imports", name, missing[0])
	}
	all, err := protodesc.NewFiles(set)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if !slices.ContainsFunc(set.GetFile(), func(f *descriptorpb.FileDescriptorProto) bool { return len(f.GetService()) > 0 }) {
		return nil, fmt.Errorf("%s describes no service: build it from the .proto files that declare the upstream's", name)
	}
	return &File{all}, nil
}

func (f *File) files(context.Context, protoreflect.FullName) (*protoregistry.Files, error) {
	return f.all, nil
}

// Close implements [Source].
func (*File) Close() {}

// missingImports lists the files that a set imports but does not hold.
func missingImports(set *descriptorpb.FileDescriptorSet) (missing []string) {
	for _, file := range set.GetFile() {
		for _, name := range file.GetDependency() {
			if !holds(set, name) {
				missing = append(missing, name)
			}
		}
	}
	return missing
}

func holds(set *descriptorpb.FileDescriptorSet, name string) bool {
	return slices.ContainsFunc(set.GetFile(), func(f *descriptorpb.FileDescriptorProto) bool { return f.GetName() == name })
}
