package compat

import (
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
)

const implied = "it is worked out for readers, and never stored"

// unrecorded says why a recording lacks a field, an enum's value, or a key in the outbox's JSON.
var unrecorded = map[protoreflect.FullName]string{
	"retryledger.v1.Operation.screening":    "it lasts only between the two commits of one request",
	"retryledger.v1.AttemptEnd.stop_reason": implied,
	"retryledger.v1.WITNESS_RECEIVER":       implied,
	"retryledger.v1.WITNESS_NOBODY":         implied,
}

// coverage is the names of the fields and enum values that a recording holds.
type coverage map[protoreflect.FullName]bool

func (c coverage) add(m proto.Message) {
	m.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		c[field.FullName()] = true
		values := []protoreflect.Value{value}
		if field.IsList() {
			values = nil
			for i := range value.List().Len() {
				values = append(values, value.List().Get(i))
			}
		}
		for _, v := range values {
			if field.Enum() != nil {
				c[field.Enum().Values().ByNumber(v.Enum()).FullName()] = true
			} else if field.Message() != nil {
				c.add(v.Message().Interface())
			}
		}
		return true
	})
}

// addRows reads the database itself, as the API hides tokens and shows some fields that are only implied.
func (c coverage) addRows(t *testing.T, dsn string) {
	db := must(open.Open(t.Context(), dsn))(t)
	defer db.Close()
	var keys []store.Key
	for _, row := range must(db.List(t.Context(), store.Query{Limit: pageSize}))(t) {
		keys = append(keys, row.Key)
	}
	for _, row := range must(db.Load(t.Context(), keys))(t) {
		r := must(database.Decode(row))(t)
		c.add(r.Operation)
		c.add(r.Result)
		if r.Result.GetScheme() == "" {
			c.addStored(t, r.Result.GetData(), &pb.Reply{})
		}
	}
	for _, entry := range must(db.Read(t.Context(), auth.Journal, 0, pageSize))(t) {
		c.addStored(t, entry.Data, &pb.Token{})
	}
}

func (c coverage) addStored(t *testing.T, data []byte, m proto.Message) {
	check(t, proto.Unmarshal(data, m))
	c.add(m)
}

// want fails unless the recording holds the name, or there is a reason why not.
func (c coverage) want(t *testing.T, name protoreflect.FullName) bool {
	switch reason := unrecorded[name]; {
	case !c[name] && reason == "":
		t.Errorf("the recording lacks %s: record it, or give the reason in unrecorded", name)
	case c[name] && reason != "":
		t.Errorf("the recording holds %s: remove it from unrecorded", name)
	}
	return c[name]
}

// wantAll wants every field of the messages and of those within them, and every value of their enums but 0.
func (c coverage) wantAll(t *testing.T, roots ...proto.Message) {
	visited := map[protoreflect.FullName]bool{}
	var visit func(protoreflect.Descriptor)
	visit = func(d protoreflect.Descriptor) {
		if d == nil || visited[d.FullName()] || d.ParentFile().Package() != "retryledger.v1" {
			return
		}
		visited[d.FullName()] = true
		switch d := d.(type) {
		case protoreflect.EnumDescriptor:
			for i := 1; i < d.Values().Len(); i++ {
				c.want(t, d.Values().Get(i).FullName())
			}
		case protoreflect.MessageDescriptor:
			for i := range d.Fields().Len() {
				if field := d.Fields().Get(i); c.want(t, field.FullName()) {
					visit(field.Message())
					visit(field.Enum())
				}
			}
		}
	}
	for _, root := range roots {
		visit(root.ProtoReflect().Descriptor())
	}
}
