package link

import (
	"net"
	"strings"
	"testing"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// release1 answers as the first release's servers do.
type release1 struct{ pb.UnimplementedRegistryServer }

func (release1) FollowSteps(_ *pb.FollowStepsRequest, stream pb.Registry_FollowStepsServer) error {
	return stream.Send(&pb.FollowStepsResponse{CaughtUp: true})
}

func TestDialRefusesAServerOfRelease1(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	pb.RegisterRegistryServer(server, release1{})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	if _, err := Dial(t.Context(), listener.Addr().String(), Options{}); err == nil || !strings.Contains(err.Error(), "upgrade every server first") {
		t.Errorf("got %v, want a refusal that says what to do", err)
	}
}
