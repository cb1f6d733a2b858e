package guard

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func answerOf(result *pb.BatchResult) *pb.Answer {
	switch r := result.GetResponse().(type) {
	case *pb.BatchResult_RecordAttempt:
		return r.RecordAttempt.GetAnswer()
	case *pb.BatchResult_Claim:
		return r.Claim.GetAnswer()
	case *pb.BatchResult_Renew:
		return r.Renew.GetAnswer()
	case *pb.BatchResult_Complete:
		return r.Complete.GetAnswer()
	}
	return nil
}

func attemptItem(req *pb.RecordAttemptRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}
}

func attachItem(req *pb.AttachRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: req}}
}

func resolveItem(req *pb.ResolveRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}}
}
