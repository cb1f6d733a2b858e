package schema

import (
	"bytes"
	"compress/gzip"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bufbuild/protocompile"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/reflection"
	v1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
)

const (
	charge = "/shop.Payments/Charge"
	source = `syntax = "proto3"; package shop; import "money.proto";
		service Payments { rpc Charge(Request) returns (Money); rpc Watch(Request) returns (stream Money); }
		message Request { Money amount = 1; string ID = 2; }`
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// compile gives money.proto and then shop.proto, whose request has a field of that name.
func compile(t *testing.T, field string) []*descriptorpb.FileDescriptorProto {
	compiler := protocompile.Compiler{Resolver: &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(map[string]string{
		"money.proto": `syntax = "proto3"; package shop; message Money { int64 cents = 1; }`, "shop.proto": strings.Replace(source, "ID", field, 1),
	})}}
	files, err := compiler.Compile(t.Context(), "money.proto", "shop.proto")
	must(t, err)
	return []*descriptorpb.FileDescriptorProto{protodesc.ToFileDescriptorProto(files[0]), protodesc.ToFileDescriptorProto(files[1])}
}

func setOf(t *testing.T, files ...*descriptorpb.FileDescriptorProto) []byte {
	data, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: files})
	must(t, err)
	return data
}

// found describes the request of a method: its ID's field and the fields of its amount, or else the error.
func found(t *testing.T, from Source, method string) string {
	m, err := Find(t.Context(), from, method)
	if err != nil {
		return err.Error()
	}
	fields := m.Request.Descriptor().Fields()
	if fields.Get(0).Message().IsPlaceholder() {
		return string(fields.Get(1).Name()) + " without cents"
	}
	return string(fields.Get(1).Name()) + " with cents"
}

func finds(t *testing.T, from Source, method, want string) {
	t.Helper()
	if got := found(t, from, method); !strings.Contains(got, want) {
		t.Errorf("%s: got %q, want %q", method, got, want)
	}
}

func TestFileIsReadOrItsFaultIsNamed(t *testing.T) {
	t.Parallel()
	files := compile(t, "id")
	whole := setOf(t, files...)
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, err := w.Write(whole)
	must(t, errors.Join(err, w.Close()))
	name := filepath.Join(t.TempDir(), "shop.binpb")
	for _, c := range []struct {
		data []byte
		want string
	}{
		{nil, "is empty"},
		{[]byte(source), "--descriptor_set_out"},
		{[]byte(protojson.Format(&descriptorpb.FileDescriptorSet{File: files})), "--descriptor_set_out"},
		{zipped.Bytes(), "--descriptor_set_out"},
		{whole[:len(whole)-9], "not a whole"},
		{setOf(t, files[1]), "lacks the import money.proto: give protoc --include_imports"},
		{setOf(t, files[0]), "describes no service"},
		{setOf(t, files[0], files[0], files[1]), "money.proto"},
	} {
		must(t, os.WriteFile(name, c.data, 0o600))
		if _, err := ReadFile(name); err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), name) {
			t.Errorf("got %v, want the file's name and %q", err, c.want)
		}
	}

	must(t, os.WriteFile(name, setOf(t, files[1], files[0]), 0o600))
	file, err := ReadFile(name)
	must(t, err)
	finds(t, file, charge, "id with cents")
	finds(t, file, "/shop.Payments/Watch", "streaming method")
	finds(t, file, "/shop.Payments/Refund", "no such method")
	finds(t, file, "/shop/Request", "no such method")
	finds(t, file, "/shop/Payments.Charge", "not the name")
}

// sparing sends one file for each question, as Python's reflection has done.
type sparing struct {
	v1.UnimplementedServerReflectionServer
	files []*descriptorpb.FileDescriptorProto
	// refusal, if set, ends every stream.
	refusal error
}

func (s *sparing) ServerReflectionInfo(stream v1.ServerReflection_ServerReflectionInfoServer) error {
	for s.refusal == nil {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		resp := &v1.ServerReflectionResponse{MessageResponse: &v1.ServerReflectionResponse_ErrorResponse{ErrorResponse: &v1.ErrorResponse{ErrorCode: int32(codes.NotFound)}}}
		for _, file := range s.files {
			if file.GetName() == req.GetFileByFilename() || len(file.GetService()) > 0 && req.GetFileContainingSymbol() == "shop.Payments" {
				data, _ := proto.Marshal(file)
				resp.MessageResponse = &v1.ServerReflectionResponse_FileDescriptorResponse{FileDescriptorResponse: &v1.FileDescriptorResponse{FileDescriptorProto: [][]byte{data}}}
			}
		}
		if err := stream.Send(resp); err != nil {
			return err
		}
	}
	return s.refusal
}

// borrowed is a listener that outlasts its server, so that the next can have its address.
type borrowed struct{ *net.TCPListener }

func (b borrowed) Close() error { return b.SetDeadline(time.Unix(1, 0)) }

func (b borrowed) Accept() (net.Conn, error) {
	conn, err := b.TCPListener.Accept()
	if err != nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func TestReflectionFollowsTheUpstreamThroughItsDeployments(t *testing.T) {
	t.Parallel()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer l.Close()
	r := Reflect(l.Addr().String(), nil)
	defer r.Close()
	deployed := func(register func(*grpc.Server), test func()) {
		server, served := grpc.NewServer(), make(chan error)
		register(server)
		must(t, l.SetDeadline(time.Time{}))
		go func() { served <- server.Serve(borrowed{l}) }()
		test()
		server.Stop()
		must(t, <-served)
		r.conn.WaitForStateChange(t.Context(), connectivity.Ready)
	}
	serving := func(s *sparing) func(*grpc.Server) {
		return func(server *grpc.Server) { v1.RegisterServerReflectionServer(server, s) }
	}
	down := serving(&sparing{refusal: status.Error(codes.Unavailable, "starting")})

	deployed(down, func() { finds(t, r, charge, ErrUnreachable.Error()) })
	deployed(serving(&sparing{files: compile(t, "first")}), func() {
		finds(t, r, charge, "first with cents")
		finds(t, r, "/shop.Refunds/Refund", "no such method")
	})
	deployed(down, func() { finds(t, r, charge, "first with cents") })
	deployed(func(server *grpc.Server) {
		files, err := protodesc.NewFiles(&descriptorpb.FileDescriptorSet{File: compile(t, "alpha")})
		must(t, err)
		grpc_reflection_v1alpha.RegisterServerReflectionServer(server, reflection.NewServer(reflection.ServerOptions{Services: server, DescriptorResolver: files}))
	}, func() { finds(t, r, charge, "alpha with cents") })
	deployed(serving(&sparing{files: compile(t, "partial")[1:]}), func() { finds(t, r, charge, "partial without cents") })
	deployed(func(*grpc.Server) {}, func() { finds(t, r, charge, "has no reflection") })
	deployed(serving(&sparing{refusal: status.Error(codes.Unauthenticated, "who?")}), func() { finds(t, r, charge, "answered Unauthenticated") })

	// Behind a load balancer the connection lasts, and only an answer's age tells.
	deployed(serving(&sparing{files: compile(t, "balanced")}), func() {
		finds(t, r, charge, "balanced")
		r.answers["shop.Payments"] = answer{err: errors.New("outdated"), conn: r.conn, at: time.Now().Add(-2 * maxAge)}
		finds(t, r, charge, "outdated")
		<-r.flight.DoChan("shop.Payments", func() (any, error) { return nil, nil })
		finds(t, r, charge, "balanced")
	})
}
