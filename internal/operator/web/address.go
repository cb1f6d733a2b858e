package web

import (
	"fmt"
	"net/url"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// address makes a URL from a path and pairs of names and values, without the empty ones.
func address(path string, pairs ...string) string {
	query := url.Values{}
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			query.Set(pairs[i], pairs[i+1])
		}
	}
	return (&url.URL{Path: path, RawQuery: query.Encode()}).String()
}

func keyPairs(key *pb.OperationKey) []string {
	return []string{"step", key.GetStep(), "scope", key.GetScope(), "id", key.GetId()}
}

func operationURL(key *pb.OperationKey) string { return address("/operation", keyPairs(key)...) }

func keyIn(query url.Values) *pb.OperationKey {
	// A scope may begin or end with a space.
	return &pb.OperationKey{Step: strings.TrimSpace(query.Get("step")), Scope: query.Get("scope"), Id: strings.TrimSpace(query.Get("id"))}
}

func threadURL(workflow string, page uint64, pairs ...string) string {
	if page > 1 {
		pairs = append(pairs, "page", fmt.Sprint(page))
	}
	return address("/workflows/"+workflow, pairs...)
}

func postURL(workflow string, number uint64, pairs ...string) string {
	return fmt.Sprintf("%s#post-%d", threadURL(workflow, pageOf(number), pairs...), number)
}
