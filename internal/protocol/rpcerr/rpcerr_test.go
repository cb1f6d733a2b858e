package rpcerr_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

func TestEveryReasonSurvivesTheWireAndABatch(t *testing.T) {
	for number := range pb.Reason_name {
		sent := rpcerr.New(pb.Reason(number), "cause %d", number).After(time.Second)
		received := status.FromProto(status.Convert(sent).Proto()).Err()
		if got := rpcerr.From(received); *got != *sent {
			t.Errorf("over the wire, %+v became %+v", *sent, *got)
		}
		if got := rpcerr.FromBatch(rpcerr.ToBatch(received)); *got != *sent {
			t.Errorf("in a batch, %+v became %+v", *sent, *got)
		}
		if got := rpcerr.Reason(fmt.Errorf("wrapped: %w", received)); got != sent.Reason {
			t.Errorf("wrapped, %v became %v", sent.Reason, got)
		}
	}
}

func TestStatusHasTheDocumentedCodeAndErrorInfo(t *testing.T) {
	for name, code := range map[string]codes.Code{
		"BAD_ID": codes.InvalidArgument, "BAD_REQUEST": codes.InvalidArgument, "TOO_LARGE": codes.InvalidArgument,
		"UNKNOWN_STEP": codes.NotFound, "UNKNOWN_OPERATION": codes.NotFound,
		"NO_PERMIT": codes.FailedPrecondition, "RETIRED": codes.FailedPrecondition,
		"NOT_A_PARTY": codes.PermissionDenied, "FORBIDDEN": codes.PermissionDenied, "UNAUTHENTICATED": codes.Unauthenticated,
		"LEDGER_UNAVAILABLE": codes.Unavailable, "NEWER_RECORD": codes.Unavailable,
		"OVERLOADED": codes.ResourceExhausted, "ASK_ALONE": codes.ResourceExhausted, "OUTDATED": codes.Aborted,
	} {
		st := status.Convert(rpcerr.New(pb.Reason(pb.Reason_value["REASON_"+name]), "cause"))
		info := st.Details()[0].(*errdetails.ErrorInfo)
		if st.Code() != code || info.GetDomain() != "retryledger" || info.GetReason() != name || len(st.Details()) != 1 {
			t.Errorf("%s: got %v with %v, want %v", name, st.Code(), st.Details(), code)
		}
	}
}

func TestForeignErrorsHaveNoReason(t *testing.T) {
	foreign, err := status.New(codes.NotFound, "no").WithDetails(&errdetails.ErrorInfo{Domain: "shop", Reason: "BAD_ID"})
	if err != nil {
		t.Fatal(err)
	}
	for err, code := range map[error]codes.Code{foreign.Err(): codes.NotFound, context.Canceled: codes.Canceled} {
		if got := rpcerr.From(err); got.Code != code || got.Reason != pb.Reason_REASON_UNSPECIFIED {
			t.Errorf("%v read as %+v", err, *got)
		}
	}
}

func TestBatchErrorNeverReadsAsSuccess(t *testing.T) {
	if code := status.Code(rpcerr.FromBatch(&pb.BatchError{})); code == codes.OK {
		t.Error("an empty batch error has the code OK")
	}
}
