package schema

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	v1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

const (
	askTime = 5 * time.Second
	// maxAge is for an upstream behind a load balancer, which is redeployed with no connection ending.
	maxAge = 10 * time.Second
)

// Reflection asks the upstream for each service's schema. An answer stands while the
// connection that it came on lasts, so a restarted upstream is asked before its first call.
type Reflection struct {
	target string
	creds  credentials.TransportCredentials
	flight singleflight.Group

	// asking is held for a whole fetch, and guards conn.
	asking sync.Mutex
	conn   *grpc.ClientConn

	mu      sync.Mutex
	answers map[protoreflect.FullName]answer
}

// answer is what the upstream last said of a service.
type answer struct {
	files *protoregistry.Files
	err   error
	conn  *grpc.ClientConn
	at    time.Time
}

// Reflect returns the Reflection of the upstream at HOST:PORT. With no TLS config it speaks in the clear.
func Reflect(address string, config *tls.Config) *Reflection {
	r := &Reflection{target: "passthrough:///" + address, creds: insecure.NewCredentials(), answers: map[protoreflect.FullName]answer{}}
	if config != nil {
		r.creds = credentials.NewTLS(config)
	}
	return r
}

// Close implements [Source].
func (r *Reflection) Close() {
	r.asking.Lock()
	defer r.asking.Unlock()
	r.hangUp()
}

func (r *Reflection) hangUp() {
	if r.conn != nil {
		r.conn.Close()
	}
}

func connected(conn *grpc.ClientConn) bool {
	return conn != nil && conn.GetState() == connectivity.Ready
}

func (r *Reflection) files(ctx context.Context, service protoreflect.FullName) (*protoregistry.Files, error) {
	r.mu.Lock()
	known := r.answers[service]
	r.mu.Unlock()
	refresh := func() <-chan singleflight.Result {
		return r.flight.DoChan(string(service), func() (any, error) { return r.refresh(service), nil })
	}
	switch {
	case !connected(known.conn):
		select {
		case fresh := <-refresh():
			known = fresh.Val.(answer)
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", ErrUnreachable, ctx.Err())
		}
	case time.Since(known.at) > maxAge:
		refresh()
	}
	return known.files, known.err
}

func (r *Reflection) refresh(service protoreflect.FullName) answer {
	ctx, cancel := context.WithTimeout(context.Background(), askTime)
	defer cancel()
	r.asking.Lock()
	defer r.asking.Unlock()
	files, err := r.fetch(ctx, service)
	fresh := answer{files: files, err: err, conn: r.conn, at: time.Now()}

	r.mu.Lock()
	defer r.mu.Unlock()
	if old := r.answers[service].files; old != nil && errors.Is(err, ErrUnreachable) {
		// Replays and retries go on while the upstream is down.
		fresh.files, fresh.err = old, nil
	}
	// A client can name any service, so misses must not pile up.
	maps.DeleteFunc(r.answers, func(_ protoreflect.FullName, a answer) bool { return a.err != nil && time.Since(a.at) > maxAge })
	r.answers[service] = fresh
	return fresh
}

func (r *Reflection) fetch(ctx context.Context, service protoreflect.FullName) (_ *protoregistry.Files, err error) {
	if !connected(r.conn) {
		// A new connection has no backoff to wait out, and revives none of the old one's answers.
		r.hangUp()
		if r.conn, err = grpc.NewClient(r.target, grpc.WithTransportCredentials(r.creds), grpc.WithNoProxy()); err != nil {
			return nil, err
		}
	}
	set, err := download(ctx, r.conn, v1.ServerReflection_ServerReflectionInfo_FullMethodName, service)
	if status.Code(err) == codes.Unimplemented {
		// The two versions differ only in name.
		set, err = download(ctx, r.conn, grpc_reflection_v1alpha.ServerReflection_ServerReflectionInfo_FullMethodName, service)
	}
	switch code := status.Code(err); code {
	case codes.OK:
	case codes.Unimplemented:
		return nil, errors.New("the upstream has no reflection: switch it on, or start the proxy with --descriptors")
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.ResourceExhausted, codes.Aborted, codes.Internal:
		// Internal is also a stream that was reset, as by an upstream that is stopping.
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	default:
		return nil, fmt.Errorf("the upstream's reflection answered %v: open it to the proxy, or start the proxy with --descriptors", code)
	}
	// Servers often lack an import that holds only options. A message that is missing is compared by its bytes.
	files, err := protodesc.FileOptions{AllowUnresolvable: true}.NewFiles(set)
	if err != nil {
		return nil, fmt.Errorf("the upstream's reflection gave a schema that is not valid: %w", err)
	}
	return files, nil
}

// download gets the file that declares a service, and all that it imports. It leaves out what the upstream does not find.
func download(ctx context.Context, conn *grpc.ClientConn, method string, service protoreflect.FullName) (*descriptorpb.FileDescriptorSet, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := conn.NewStream(ctx, &v1.ServerReflection_ServiceDesc.Streams[0], method)
	if err != nil {
		return nil, err
	}
	set := new(descriptorpb.FileDescriptorSet)
	request := &v1.ServerReflectionRequest{MessageRequest: &v1.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: string(service)}}
	for asked := map[string]bool{}; ; {
		if err := addFiles(set, stream, request); err != nil {
			return nil, err
		}
		// Some servers send a file's imports with it, and some wait to be asked.
		missing := slices.DeleteFunc(missingImports(set), func(name string) bool { return asked[name] })
		if len(missing) == 0 {
			return set, nil
		}
		asked[missing[0]] = true
		request = &v1.ServerReflectionRequest{MessageRequest: &v1.ServerReflectionRequest_FileByFilename{FileByFilename: missing[0]}}
	}
}

func addFiles(set *descriptorpb.FileDescriptorSet, stream grpc.ClientStream, request *v1.ServerReflectionRequest) error {
	// After io.EOF, receiving gives the stream's status.
	if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	response := new(v1.ServerReflectionResponse)
	if err := stream.RecvMsg(response); err != nil {
		return err
	}
	if failed := response.GetErrorResponse(); failed != nil && codes.Code(failed.GetErrorCode()) != codes.NotFound {
		return status.Error(codes.Code(failed.GetErrorCode()), failed.GetErrorMessage())
	}
	for _, data := range response.GetFileDescriptorResponse().GetFileDescriptorProto() {
		file := new(descriptorpb.FileDescriptorProto)
		if err := proto.Unmarshal(data, file); err != nil {
			return err
		}
		if !holds(set, file.GetName()) {
			set.File = append(set.File, file)
		}
	}
	return nil
}
