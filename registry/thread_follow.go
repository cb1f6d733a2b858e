package registry

import (
	"bytes"
	"fmt"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// VerifyPost is [VerifyThread] for a reader that holds one post at a time.
// previous has passed it already, and is nil before the first post.
func VerifyPost(previous, post *pb.Post) error {
	switch number := previous.GetNumber() + 1; {
	case previous == nil:
		return VerifyThread([]*pb.Post{post}, nil)
	case post.GetNumber() != number || !bytes.Equal(post.GetHash(), hashOf(post)):
		return &ThreadError{number, "was changed or is missing"}
	case !bytes.Equal(post.GetPreviousHash(), previous.GetHash()):
		return &ThreadError{number - 1, fmt.Sprintf("was changed: post %d followed another", number)}
	}
	return nil
}
