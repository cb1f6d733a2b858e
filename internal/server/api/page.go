package api

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

var errBadPageToken = fault.BadRequest("page_token is not one that this listing returned")

func pageSize(asked uint32, limit int) int {
	return int(min(cmp.Or(asked, limits.DefaultPage), uint32(limit)))
}

// pageOf is a page of a list that only grows at its end, and the next page's token.
func pageOf[M proto.Message](all []M, token string, size int) (page []M, next string, err error) {
	from, err := strconv.Atoi(cmp.Or(token, "0"))
	if err != nil || from < 0 || from > len(all) {
		return nil, "", errBadPageToken
	}
	if page = limits.FitPage(all[from:], size); from+len(page) < len(all) {
		next = strconv.Itoa(from + len(page))
	}
	return page, next, nil
}

// cursor is what a page token holds.
type cursor struct {
	Descending bool
	Micros     int64
	Key        store.Key
}

// pageToken leads to the rows after last. For a listing of turns it also holds the time of
// the first page: every turn taken makes a later one, so the listing might otherwise never end.
func pageToken(q store.Query, last store.Row) string {
	data, _ := binary.Append(nil, binary.BigEndian, cursor{q.Descending, q.CursorAt(last).Time.UnixMicro(), last.Key}) // a fixed size cannot fail
	if len(q.Urgencies) > 0 {
		data = binary.BigEndian.AppendUint64(data, uint64(q.InspectBy.UnixMicro()))
	}
	return base64.RawURLEncoding.EncodeToString(data)
}

// resume moves a query to the place that a page token holds.
func resume(q *store.Query, token string) error {
	if token == "" {
		return nil
	}
	var c cursor
	data, err := base64.RawURLEncoding.DecodeString(token)
	if err != nil {
		return errBadPageToken
	}
	n, err := binary.Decode(data, binary.BigEndian, &c)
	q.After = &store.Cursor{Time: time.UnixMicro(c.Micros).UTC(), Key: c.Key}
	if err != nil || c.Descending != q.Descending || !timestamppb.New(q.After.Time).IsValid() {
		return errBadPageToken
	}
	switch rest := data[n:]; {
	case len(q.Urgencies) == 0 && len(rest) == 0:
		return nil
	case len(q.Urgencies) > 0 && len(rest) == 8:
		began := int64(binary.BigEndian.Uint64(rest))
		q.InspectBy = time.UnixMicro(min(max(began, c.Micros), q.InspectBy.UnixMicro())).UTC()
		return nil
	}
	return errBadPageToken
}
