package link

import (
	"crypto/sha256"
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

func TestUnguardedStepBindsNothingButStaysKnown(t *testing.T) {
	revision := func(n uint32, method string) *pb.Agreement {
		return &pb.Agreement{Step: "shop/charge", Revision: n, Binding: &pb.Agreement_Grpc{Grpc: method}}
	}
	news := func(agreements ...*pb.Agreement) *pb.FollowStepsResponse {
		return &pb.FollowStepsResponse{Agreements: agreements, History: make([]byte, sha256.Size)}
	}
	moved := new(Steps).with(news(revision(1, "/a.A/Old"), revision(2, "/a.A/New")))
	for name, steps := range map[string]*Steps{"moved": moved, "forgotten in a restore": moved.restarted().with(news())} {
		if old := steps.Method("/a.A/Old"); len(old) != 1 || old[0].Agreement.GetRevision() != 2 {
			t.Errorf("%s: the old method has the bindings %v", name, old)
		}
	}
	last := revision(3, "/a.A/New")
	last.Retired, last.Unguarded = true, true
	if steps := moved.with(news(last)); len(steps.Bindings()) != 0 || len(steps.All()) != 1 {
		t.Errorf("got the bindings %v and the steps %v", steps.Bindings(), steps.All())
	}
}
