// Package permit writes and reads the token that allows one attempt.
package permit

import (
	"encoding/base64"
	"errors"
	"math"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const (
	prefix    = "rl1."
	maxLength = 1024
)

var (
	encoding     = base64.RawURLEncoding.Strict()
	errMalformed = errors.New("the permit is malformed")
)

// Permit names an attempt. Only the nonce proves that the ledger issued it.
type Permit struct {
	Key      *pb.OperationKey
	Revision uint32
	Attempt  uint32
	Nonce    []byte
}

// String is the permit as it travels in a header.
func (p Permit) String() string {
	buf := make([]byte, 0, 128)
	buf = protowire.AppendVarint(buf, uint64(p.Revision))
	buf = protowire.AppendVarint(buf, uint64(p.Attempt))
	buf = protowire.AppendBytes(buf, p.Nonce)
	buf = protowire.AppendString(buf, p.Key.GetStep())
	buf = protowire.AppendString(buf, p.Key.GetScope())
	buf = protowire.AppendString(buf, p.Key.GetId())
	return prefix + encoding.EncodeToString(buf)
}

// Parse reads what String wrote.
func Parse(text string) (Permit, error) {
	body, ok := strings.CutPrefix(text, prefix)
	if !ok || len(text) > maxLength {
		return Permit{}, errMalformed
	}
	buf, err := encoding.DecodeString(body)
	if err != nil {
		return Permit{}, errMalformed
	}
	var numbers [2]uint32
	for i := range numbers {
		v, n := protowire.ConsumeVarint(buf)
		if n < 0 || v > math.MaxUint32 {
			return Permit{}, errMalformed
		}
		numbers[i], buf = uint32(v), buf[n:]
	}
	var fields [4][]byte
	for i := range fields {
		v, n := protowire.ConsumeBytes(buf)
		if n < 0 {
			return Permit{}, errMalformed
		}
		fields[i], buf = v, buf[n:]
	}
	if len(buf) > 0 {
		return Permit{}, errMalformed
	}
	return Permit{
		Key:      &pb.OperationKey{Step: string(fields[1]), Scope: string(fields[2]), Id: string(fields[3])},
		Revision: numbers[0],
		Attempt:  numbers[1],
		Nonce:    fields[0],
	}, nil
}
