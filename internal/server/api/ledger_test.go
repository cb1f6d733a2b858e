package api

import (
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestRefusalFitsTheRoomKeptForIt(t *testing.T) {
	if size := proto.Size(&pb.BatchResponse{Results: []*pb.BatchResult{errorResult(errAskAlone)}}); size > askAloneBytes {
		t.Errorf("a refusal takes %d bytes, more than the %d kept for it", size, askAloneBytes)
	}
}
